"""The terms that a report may use, each with its meaning."""

import re

from automl.runs.result import MetricInfo

_TERMS = {
    "agent": "What proposes policies in a search, and learns from their rewards.",
    "agreement": "The share of samples on which the model gives the original's answer.",
    "bit operations": "FLOPs, each multiplied by the bits of its weight and of its input.",
    "branch": "Layers whose result is added to a shortcut. The method depth removes some.",
    "calibration": "Training samples on which the original is measured and the model refitted.",
    "channel": "One of a layer's outputs. Removing some makes the layer narrower.",
    "ddpg": "Deep deterministic policy gradient, a reinforcement-learning agent.",
    "divergence": "How far a model's outputs are from the original's; 0 if they are the same.",
    "episode": "One policy that the agent proposed, with its reward.",
    "expected loss": "The loss of score that the two models' outputs imply; steadier than labels.",
    "fidelity": "A reward for staying close to the original's outputs.",
    "finalist": "One of the best policies of a search, built as it would be delivered.",
    "fine-tuning": "Training the compressed model a little, to win back some of its score.",
    "FLOPs": "Multiply-accumulates of convolutions and matrix products, for one input.",
    "front": "The policies that no other beats on both cost and divergence.",
    "frozen": "A slot that cannot be compressed.",
    "K type": "One of llama.cpp's ways of storing weights, in blocks of 256.",
    "KL": "Kullback-Leibler divergence of the next token's probabilities; 0 if they are the same.",
    "policy": "A value for every slot: how far each part of the model is compressed.",
    "prior": "The policy suggested by compressing each slot alone. The agent has to beat it.",
    "pt": "Percentage points.",
    "quartiles": "The range that holds the middle half of the repeated measurements.",
    "rank": "The width between the two thinner layers that replace one layer.",
    "repair": "Refitting the remaining weights to the original's outputs, without training.",
    "reward": "The number that a search maximises, on reward samples kept apart from the test.",
    "sampling error": "Other test samples would give a change within this, 19 times in 20.",
    "screening": "A quick estimate for a policy, on few samples.",
    "slot": "One decision about a part of the model, such as a layer's width or its bits.",
    "soft divergence": "The divergence of flattened probabilities, steadier on few samples.",
    "sparsity": "Setting single weights to zero.",
    "standard error": "Other samples would give a figure within this, two times in three.",
    "uniform": "The policy that compresses every slot alike.",
    "worker": "A process that builds and scores candidates.",
}


def terms_in(text: str, metric: MetricInfo) -> dict[str, str]:
    """The terms that the text uses, and those that their meanings use in turn."""
    terms = _TERMS | ({metric.name: metric.meaning} if metric.meaning else {})
    found = {
        term: meaning
        for term, meaning in sorted(terms.items(), key=lambda each: each[0].lower())
        if re.search(
            rf"(?<![\w./-]){re.sub('y$', '(y|ie)', re.escape(term))}(e?s)?(?![\w/]|\.\w)",
            text,
            re.IGNORECASE,
        )
    }
    meanings = " ".join(each for each in found.values() if each not in text)
    return terms_in(f"{text} {meanings}", metric) if meanings else found
