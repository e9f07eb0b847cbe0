"""Made-up reviews, each with 1 for praise or 0. The two sets share no noun and no adjective."""

import numpy as np


def _reviews(things: str, good: str, bad: str) -> tuple[list[str], np.ndarray]:
    words = [(word, 1) for word in good.split()] + [(word, 0) for word in bad.split()]
    pairs = [
        (f"The {thing} was {word}.", label) for thing in things.split() for word, label in words
    ]
    return [text for text, _ in pairs], np.array([label for _, label in pairs], np.float32)


TRAINING = _reviews("film meal hotel", "great lovely superb pleasant", "awful dull poor nasty")
HELD_OUT = _reviews(
    "book concert trip lecture", "excellent wonderful brilliant", "terrible dreadful boring"
)
