"""Opacus's PRV accountant, fed nothing but a party of privacy.json."""

import warnings


def prv_epsilon(party, error):
    """An upper bound that is within twice ``error`` of the truth."""
    from opacus.accountants import PRVAccountant

    accountant = PRVAccountant()
    accountant.history = [(m["noise_multiplier"], m["sample_rate"], m["count"]) for m in party["mechanisms"]]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return accountant.get_epsilon(party["delta"], eps_error=error)
