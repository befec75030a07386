"""The compiled part of the CPU runner.

Every kernel keeps one rule: a token's result is the same sequence of IEEE operations whatever
else is in the batch and whichever thread computes it. So vectors are explicit, sums run in a
fixed order, and fast-math is off.
"""
