"""Test a guarantee by attacking the real training code.

``bounds``      from right guesses to a lower bound on epsilon
``subjects``    what is audited: fine-tuning, or a simulated federation
``hooks``       the curator through which an audit sees and steers each use of the mechanism
``rehearsal``   what one unit really adds to a sum, how much noise there is, and whether anything avoids it
``gradients``   canaries for an attacker who sees every noisy sum
``canaries``    canaries for an attacker who sees the model
``membership``  attacks on ordinary examples, and ``roc`` for their figures
``audit``       all of them, and the verdict
"""
