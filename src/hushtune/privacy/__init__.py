"""Everything that the guarantee rests on. Read it in this order:

``plan``         what a run may do, fixed from public quantities
``randomness``   where samples and noise come from
``mechanism``    sample, clip, sum, add noise: the only way out for private data
``model_state``  and the guard against a model that would make another
``accounting``   from a list of mechanisms to epsilon
``calibration``  from a target epsilon to a plan
``statement``    the plan as privacy.json, and its check
``ledger``       what each data set has spent, and its cap
"""
