"""A site's side of a run. It alone holds data and ledger, and trusts nothing in an instruction.

The server sends ``hello``, to which the site says who it is, then ``plan``, to which it shows the plan that it
would follow, and under a secure sum ``peers``, to which it checks the others' keys. None of these costs anything. The
first ``round`` charges the ledger, ``finish`` writes the release, and ``scores`` asks for noisy scores of it.
"""

import hashlib
import traceback
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from pydantic import Field, ValidationError

from hushtune.data import load_data
from hushtune.data.identity import data_identity
from hushtune.deployment import scores, wire
from hushtune.deployment import terms as jobs
from hushtune.deployment.admission import admit, check_sole_site, check_trust, note_offer
from hushtune.deployment.codes import Code, Refusal, refusal_packet
from hushtune.deployment.site_keys import SiteKeys
from hushtune.deployment.terms import Introduction, Strict, Terms
from hushtune.errors import BudgetError, HushtuneError, OptionError, RunError
from hushtune.federated import methods
from hushtune.federated.messages import MessageError
from hushtune.federated.metrics import summarise
from hushtune.federated.parties import DurableSite, RoundLost, Site, make_plans
from hushtune.federated.protocol import Federation, Method
from hushtune.inference import load
from hushtune.inference.apart import assess_apart
from hushtune.options.deployment import LOCAL_OPTIONS, SitePolicy
from hushtune.options.training import chosen_fit
from hushtune.privacy.accounts import Cap, Entry
from hushtune.privacy.ledger import Ledger
from hushtune.privacy.plan import Plan
from hushtune.privacy.secure_sum import Masker, ProtocolError
from hushtune.runs import release
from hushtune.runs.folder import Proposal, RunFolder, open_run, stored_settings
from hushtune.runs.lineage import parent_statements
from hushtune.support import console
from hushtune.support.files import make_private_folder, read_json
from hushtune.support.rounding import about_equal, rounded_up

# Whether a round fails might depend on the data, so the server doesn't get to try without end.
_MOST_FAILURES = 3


class _Instruction(Strict):
    verb: Literal["hello", "plan", "peers", "round", "finish", "scores"]
    terms: Terms
    number: int = Field(0, strict=True, ge=0)
    promises: dict[str, str] = Field(default_factory=dict)
    offers: dict[str, str] = Field(default_factory=dict)  # Under a secure sum, each site's signed key for the run.
    max_grad_norm: float | None = None  # What a trusted server sizes its noise by.


@dataclass(frozen=True)
class _Offer:
    terms: Terms
    method: Method
    plans: dict[str, Plan]  # The site's own, and that of its test units if it sends scores.


@dataclass(frozen=True)
class _OpenRun:
    terms: Terms
    folder: RunFolder
    durable: DurableSite


class SiteService:
    """Use it from one thread. It reads the data once, so no job has a say in what is read."""

    def __init__(self, policy: SitePolicy) -> None:
        if unknown := [name for name in policy.methods if name not in methods.METHODS]:
            raise OptionError(f"There is no method {unknown[0]!r}. A policy may list {', '.join(methods.METHODS)}.")
        self.policy, self.ledger = policy, Ledger(policy.ledger)
        self.limit = int(policy.max_message_mb * wire.MEGABYTE)
        self.data = load_data(policy.data, policy, policy.test)
        self.dataset = policy.dataset or str(self.data.name)
        self._scored = None if policy.scores == "none" else self.data.test
        self._identity = (data_identity if policy.scores == "none" else scores.identity_with_test)(self.data, policy)
        self._keys = SiteKeys(policy) if policy.secure_sum else None
        make_private_folder(policy.runs)
        if policy.cap is None:
            console.warn("The policy sets insecure_noise_seed, so this site's runs have no guarantee.")
        else:
            self._tighten_cap(Cap(policy.cap, policy.cap_delta))
            self.ledger.identify(self.dataset, self._identity)
        self._offer: _Offer | None = None
        self._run: _OpenRun | None = None
        self._open = ExitStack()
        self._failures: Counter[str] = Counter()

    def _tighten_cap(self, wanted: Cap) -> None:
        """A restart never loosens a cap, which the owner may have lowered to stop the spending."""
        current = self.ledger.accounts().caps.get(self.dataset)
        wanted = replace(wanted, per_unit=bool(current and current.per_unit))  # That is the owner's choice.
        cap = current or wanted
        cap = replace(cap, epsilon=min(wanted.epsilon, cap.epsilon), delta=min(wanted.delta, cap.delta))
        if cap != current:
            self.ledger.set_cap(self.dataset, cap)
            console.note(f"Set the cap on '{self.dataset}' to epsilon {cap.epsilon:g} in {self.ledger.path}")
        if cap != wanted:
            console.warn(
                f"The ledger's cap, epsilon {cap.epsilon:g} at delta {cap.delta:g}, is stricter than the policy's, "
                "and holds. To raise it, use 'hushtune ledger cap'."
            )

    def close(self) -> None:
        self._run = self._offer = None
        self._open.close()

    def oversized(self) -> bytes:
        console.warn(f"Refused a message of over {self.policy.max_message_mb:g} MB, the policy's max_message_mb.")
        return refusal_packet(Code.OVERSIZED)

    def answer(self, packet: bytes) -> bytes:
        """Whatever goes wrong, only a code goes back."""
        instruction = None
        try:
            instruction, body = _read(packet)
            if self._failures[instruction.terms.run] >= _MOST_FAILURES:
                raise Refusal(Code.FAILED, "This run has failed too often. Fix the cause, and restart the site.")
            return self._answer(instruction, body)
        except Refusal as refusal:
            console.warn(f"Refused ({refusal.code}): {refusal}")
            return refusal_packet(refusal.code)
        except Exception as error:
            self._note_failure(instruction.terms if instruction else None, error)
            self.close()
            return refusal_packet(Code.FAILED)

    def _note_failure(self, terms: Terms | None, error: Exception) -> None:
        console.warn(f"Failed: {error if isinstance(error, HushtuneError) else traceback.format_exc()}")
        if terms is not None:
            self._failures[terms.run] += 1

    def _answer(self, instruction: _Instruction, body: bytes) -> bytes:
        terms = instruction.terms
        if instruction.verb == "hello":
            admit(self.policy, terms)
            return wire.pack(self._introduction().said())
        if instruction.verb == "plan":
            return wire.pack(self._show_plan(self._make_offer(terms)))
        if instruction.verb == "peers":
            self._check_peers(instruction, self._make_offer(terms))
            return wire.pack({})
        if self._run is None or self._run.terms != terms:
            self._run = self._open_run(instruction)
        folder = self._run.folder
        if instruction.verb == "scores":
            return self._say_once(self._run, self._scoring(self._run, instruction), "scores", 0, body)
        _check_bound(instruction, folder.plans[self.policy.name], folder.settings)
        reply = self._say_once(self._run, self._run.durable, "round", instruction.number, body)
        return wire.pack({"statement": self._finish(self._run)}) if instruction.verb == "finish" else reply

    def _introduction(self) -> Introduction:
        return Introduction(
            units=self.data.train.unit_count,
            classes=self.data.train.classes,
            named_classes=self.data.named_classes,
            unit_column=self.data.train.unit_column,
            insecure_noise_seed=self.policy.insecure_noise_seed,
            scores=self.policy.scores,
            test_units=self._scored.unit_count if self._scored else None,
        )

    def _make_offer(self, terms: Terms) -> _Offer:
        if self._offer is not None and self._offer.terms == terms:
            return self._offer
        policy, train, options = self.policy, self.data.train, admit(self.policy, terms)
        if terms.units.get(policy.name) != train.unit_count:
            raise Refusal(Code.CHANGED, f"The job doesn't list '{policy.name}' with its {train.unit_count} units.")
        if self._keys and options.secure_sum:
            self._keys.check_peers(terms)
        self.close()
        local = {name: getattr(policy, name) for name in LOCAL_OPTIONS}
        local["fit"] = chosen_fit(options.fit, stored_settings(policy.runs / terms.run))
        options = jobs.localised(options, policy.model_folder, **local)
        try:
            method = methods.build_method(Federation(options, train.classes, terms.units, self.data.named_classes))
            if (steps := sum(request.count for request in method.budget(policy.name))) > policy.max_steps:
                raise OptionError(f"The job plans {steps:,} steps, which is over the policy's max_steps.")
            if options.epochs and method.settings["rounds"] > policy.max_rounds:
                raise OptionError("The job's epochs take more rounds than the policy's max_rounds.")
            if stored_settings(policy.runs / terms.run) is None:
                method.rehearse_export()
                method.require_room(len(train))
            plans = make_plans(method, [policy.name])
            if self._scored:
                units, pooled = self._scored.unit_count, policy.scores == "pooled"
                plans[scores.party_of(policy.name)] = scores.scores_plan(units, options, len(terms.units), pooled)
        except (OptionError, BudgetError) as error:
            raise Refusal(Code.OPTIONS, str(error)) from None
        check_trust(policy, plans[policy.name])
        self._offer = _Offer(terms, method, plans)
        return self._offer

    def _entry(self, offer: _Offer) -> Entry:
        guarantee, unit = self.policy.insecure_noise_seed is None, self.data.train.unit_column
        return Entry("", self.dataset, unit, "site", guarantee, ((*offer.plans.values(),),), identity=self._identity)

    def _show_plan(self, offer: _Offer) -> dict[str, Any]:
        try:
            self.ledger.charge(self._entry(offer), dry_run=True)
        except BudgetError as error:
            raise Refusal(Code.CAP, str(error)) from None
        method, (plan, *of_test) = offer.method, offer.plans.values()
        shown = {"plan": plan.to_json(), "settings": method.settings, "fingerprint": method.fingerprint}
        if self._keys and plan.sharing:
            note_offer(self.ledger, self._entry(offer), offer.terms, self.policy.name)
            shown["offer"] = self._keys.offer(offer.terms, jobs.promise(self._introduction(), plan.to_json()))
        return shown | ({"test_plan": of_test[0].to_json()} if of_test else {})

    def _masker(self, instruction: _Instruction, plan: Plan) -> Masker | None:
        keys = self._keys
        return keys.masker(instruction.terms, plan, instruction.offers, instruction.promises) if keys else None

    def _check_peers(self, instruction: _Instruction, offer: _Offer) -> None:
        if self._masker(instruction, offer.plans[self.policy.name]):
            offered = self.ledger, self._entry(offer), offer.terms, self.policy.name
            note_offer(*offered)  # A cap may have been set since the offer.
            check_sole_site(*offered)

    def _check_promise(self, plan: Plan, promise: str | None) -> None:
        if promise != jobs.promise(self._introduction(), plan.to_json()):
            raise Refusal(Code.CHANGED, "The site's plan, classes, unit or seed are not those that the server knows.")

    def _open_run(self, instruction: _Instruction) -> _OpenRun:
        terms, promise = instruction.terms, instruction.promises.get(self.policy.name)
        policy, train, offer = self.policy, self.data.train, self._make_offer(terms)
        method, options, seed = offer.method, offer.method.federation.options, policy.insecure_noise_seed
        fingerprints = {"data": train.fingerprint(), "model": method.fingerprint}
        fingerprints |= {"test data": self._scored.fingerprint()} if self._scored else {}
        proposal = Proposal(
            "site",
            jobs.run_options(terms, policy.runs / terms.run, ledger=policy.ledger, insecure_noise_seed=seed),
            self.dataset,
            train.unit_column,
            fingerprints | {"sites": jobs.digest([*terms.units.items()])},
            offer.plans,
            method.settings,
            (*method.notes, *jobs.notes(options), *[scores.NOTE] * bool(self._scored)),
            parent_statements(options.model, seed is None, train.unit_column, options.revision),
            identity=self._identity,
            reading=policy,
        )
        if not proposal.options.resume:
            self._check_promise(offer.plans[policy.name], promise)
            self._check_peers(instruction, offer)
            _check_bound(instruction, offer.plans[policy.name], method.settings)
        key = self._keys.public(terms) if self._keys and options.secure_sum else None
        if key and not proposal.options.resume and any(seal.endswith(key) for seal in self.ledger.sealed()):
            raise Refusal(Code.ANSWERED, "The run's key has masked replies before, and masks serve once. Start anew.")
        with ExitStack() as stack:
            try:
                folder = stack.enter_context(open_run(proposal))
            except BudgetError as error:
                raise Refusal(Code.CAP, str(error)) from None
            except RunError as error:
                raise Refusal(Code.CHANGED if proposal.options.resume else Code.FAILED, str(error)) from None
            plan = folder.plans[policy.name]
            self._check_promise(plan, promise)
            check_trust(policy, plan)
            if not about_equal(folder.settings, method.settings, 0.0):  # The defaults have changed since.
                method = methods.build_method(method.federation, folder.settings)
            console.note(f"Run {terms.run}: {options.method} at epsilon {rounded_up(plan.epsilon)}")
            site = Site(method, policy.name, train, plan, self._masker(instruction, plan))
            durable, sealed = DurableSite(site, folder.private / "site.safetensors"), self.ledger.sealed()
            if any(f"{folder.id}/round-{number}" in sealed for number in range(site.answered + 1, method.rounds)):
                raise Refusal(Code.ANSWERED, f"{folder.path} is older than the ledger's record of it. Start a new run.")
            if key:
                self.ledger.seal(f"{folder.id}/key-{key}", key)
            self._open = stack.pop_all()
        return _OpenRun(terms, folder, durable)

    def _say_once(self, run: _OpenRun, durable: DurableSite, kind: str, number: int, request: bytes) -> bytes:
        """The ledger notes each reply too, so a run folder that is put back from a backup can't say it anew.

        A round that failed after it had used its budget is lost. The site says so, and the run goes on.
        """
        past = number <= durable.site.answered
        try:
            reply = durable.answer(number, request)
        except RoundLost:
            reply = b""
        except Exception as error:
            if past or not durable.has_lost(number):
                if isinstance(error, MessageError | ProtocolError):
                    raise Refusal(Code.ANSWERED if past else Code.MALFORMED, str(error)) from None
                raise
            self._note_failure(run.terms, error)
            reply = b""
        self.ledger.seal(f"{run.folder.id}/{kind}-{number}", hashlib.sha256(reply).hexdigest())
        return wire.pack({} if reply else {"lost": True}, reply)

    def _scoring(self, run: _OpenRun, instruction: _Instruction) -> DurableSite:
        folder, name = run.folder, self.policy.name
        if not (self._scored and folder.finished and (plan := folder.plans.get(scores.party_of(name)))):
            raise Refusal(Code.MALFORMED, "The server asked for scores that the plan lacks, or before the run's end.")
        assess = partial(assess_apart, load(folder.path, site=name, device=self.policy.device))
        site = scores.scoring_site(run.durable.site, self._scored, plan, self._masker(instruction, plan), assess)
        return DurableSite(site, folder.private / "scores.safetensors")

    def _finish(self, run: _OpenRun) -> Any:
        folder, site = run.folder, run.durable.site
        if not site.finished:
            raise Refusal(Code.MALFORMED, "The server asked to finish before the last round.")
        if not folder.finished:
            own = {"name": site.name, "units": site.curator.plan.units, "accuracy": None}
            folder.write_metrics({"accuracy": None, "sites": [own]} | self._evaluate(site))
            folder.publish(lambda into: site.method.export({site.name: site.half.result()}, None, into))
            console.note(f"Run {run.terms.run} has finished: {folder.path}")
        self.close()
        return read_json(folder.weights / release.STATEMENT)

    def _evaluate(self, site: Site) -> dict[str, Any]:
        """The test images are in no plan, so even a failure on them must not show in the reply."""
        try:
            if (test := self.data.test) is None:
                return {}
            alone = replace(site.method.federation, units={site.name: site.curator.plan.units})
            figures = site.half.evaluate(test, [])
            return summarise(alone, {site.name: figures}, together=figures["assessment"])
        except Exception as error:
            console.warn(f"The run has no score: {error}")
            return {}


def _check_bound(instruction: _Instruction, plan: Plan, settings: Mapping[str, Any]) -> None:
    theirs = instruction.max_grad_norm
    if theirs is not None and plan.trusts_server and settings["max_grad_norm"] > theirs * (1 + 1e-6):
        raise Refusal(Code.VERSION, "This site clips to a larger norm than the server's noise is sized for.")


def _read(packet: bytes) -> tuple[_Instruction, bytes]:
    try:
        head, body = wire.unpack(packet)
        return _Instruction.model_validate(head), body
    except wire.OtherFormat:
        raise Refusal(Code.VERSION, "The server runs another version of hushtune.") from None
    except (wire.BadPacket, ValidationError):
        raise Refusal(Code.MALFORMED, "The server sent something that is no instruction.") from None
