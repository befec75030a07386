"""Whether a build of torch has code that an NVIDIA card can run."""

import re


def explain_mismatch(card: str, capability: tuple[int, int], built_for: list[str]) -> str | None:
    """`built_for` is torch's list, such as sm_80 and compute_120.

    Machine code (sm) runs on later cards of the same major version, and PTX (compute) on any later
    card. A list without either is not NVIDIA's, and is trusted.
    """
    matches = filter(None, (re.match(r"(sm|compute)_(\d+)(\d)", name) for name in built_for))
    targets = [(match[1], (int(match[2]), int(match[3]))) for match in matches]
    if not targets or any(
        version <= capability and (kind == "compute" or version[0] == capability[0])
        for kind, version in targets
    ):
        return None
    oldest = min(version for _, version in targets)
    age, cuda = ("old", "an older") if capability < oldest else ("new", "a newer")
    return (
        f"the {card} (compute capability {capability[0]}.{capability[1]}) is too {age} for this "
        f"torch, which was built for {', '.join(built_for)}. Install a torch for {cuda} CUDA"
    )
