"""Drafts that are right, wrong or random, in place of the drafter's."""

import random

from kvfork.engine.drafts.drafter import Drafter
from kvfork.sampling.sample import Sample


class AnyDrafts:
    """It knows what every seeded sample drew in an earlier run, and so can be right."""

    def __init__(self, monkeypatch, seed=0, right=0.8, most=20):
        self.rng, self.right, self.most, self.drawn = random.Random(seed), right, most, {}
        make = Sample.__init__

        def remember(sample, *arguments):
            make(sample, *arguments)
            self.drawn.setdefault(name_of(sample), []).append(sample.tokens)

        monkeypatch.setattr(Sample, "__init__", remember)
        monkeypatch.setattr(Drafter, "_choose", lambda _, *step: self.choose(*step))

    def choose(self, sequences, room):
        drafts, spare = [], room.spare
        for at, sequence in enumerate(sequences):
            sample = sequence.samples[0]
            most = min(
                self.rng.randint(0, self.most), spare, sample.last_position - sequence.length
            )
            truth = max(self.drawn[name_of(sample)], key=len)
            truth = truth[sequence.length - sample.group.before.length :]
            draft = [
                token if self.rng.random() < self.right else self.rng.randrange(300)
                for token in [*truth, *[7] * most][:most]
            ]
            if draft:
                drafts.append((at, len(draft), draft))
                spare -= len(draft)
        return drafts, self.rng.random() < 0.3


def name_of(sample):
    return sample._key, sample.group.before.length, repr(sample.resolved.params)
