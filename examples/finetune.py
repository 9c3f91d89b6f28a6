"""Fine-tunes a published sentence encoder with a new head, to tell what a request is about.

    python examples/finetune.py [--output tuned.onnx]

It downloads MiniLM and its tokenizer, and needs huggingface_hub and tokenizers, but not PyTorch.
"""

import argparse

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import jitnet as jn

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
WIDTH, LENGTH, BATCH = 384, 16, 6
REQUESTS = {
    "billing": [
        "I was charged twice this month.",
        "Where can I find my invoice?",
        "Please refund the last payment.",
        "My card was declined at the checkout.",
        "Why did the price go up?",
        "Can I pay by bank transfer?",
        "The receipt shows the wrong amount.",
        "There is a fee that I do not recognise.",
    ],
    "delivery": [
        "My parcel has not arrived.",
        "Can you ship to another address?",
        "The tracking number does not work.",
        "The box was left out in the rain.",
        "How long does shipping take?",
        "The courier never rang the bell.",
        "My order went to the wrong house.",
        "When will the package get here?",
    ],
    "account": [
        "I forgot my password.",
        "How do I change my user name?",
        "The site keeps logging me out.",
        "Please delete my profile.",
        "I never got the verification code.",
        "Someone else has signed in as me.",
        "I am locked out after three attempts.",
        "How do I turn on two-factor login?",
    ],
}
HELD_OUT = 2  # of each topic


class Classifier(jn.nn.Module):
    """An encoder, the mean over its tokens, and a new linear head."""

    def __init__(self, encoder, classes):
        self.encoder, self.head = encoder, jn.nn.Linear(WIDTH, classes)

    def forward(self, input_ids, attention_mask):
        hidden = self.encoder(input_ids, attention_mask, jn.zeros_like(input_ids))
        mask = jn.expand_dims(attention_mask, -1).astype("float32")
        return self.head((hidden * mask).sum(1) / mask.sum(1))


def encoded(tokenizer, part):
    """The token ids, the masks and the labels of the slice `part` of each topic's requests."""
    pairs = [(text, label) for label, texts in enumerate(REQUESTS.values()) for text in texts[part]]
    rows = [(t.ids, t.attention_mask) for t in tokenizer.encode_batch([text for text, _ in pairs])]
    return *map(np.array, zip(*rows, strict=True)), np.array([label for _, label in pairs])


def train(net, examples, epochs):
    optimizer = jn.optim.AdamW(net.parameters(), lr=2e-4)

    @jn.jit
    def step(ids, mask, labels):
        optimizer.zero_grad()
        loss = jn.nn.cross_entropy(net(ids, mask), labels)
        loss.backward()
        optimizer.step()
        return loss

    generator = np.random.default_rng(0)
    for epoch in range(1, epochs + 1):
        batches = generator.permutation(len(examples[0])).reshape(-1, BATCH)
        losses = [step(*(column[batch] for column in examples)).item() for batch in batches]
        print(f"epoch {epoch}: loss {np.mean(losses):.3f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--output", default="tuned.onnx", help="where to save the classifier")
    parser.add_argument("--epochs", type=int, default=5)
    args = parser.parse_args()

    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_padding(length=LENGTH)
    tokenizer.enable_truncation(LENGTH)

    jn.seed(0)
    encoder = jn.load(hf_hub_download(REPOSITORY, "onnx/model.onnx"), mode="train")
    net = Classifier(encoder.freeze("embeddings"), len(REQUESTS))
    train(net.train(), encoded(tokenizer, slice(-HELD_OUT)), args.epochs)

    ids, mask, labels = encoded(tokenizer, slice(-HELD_OUT, None))
    jn.export(net, args.output, ids, mask)
    right = jn.load(args.output)(ids, mask).numpy().argmax(1) == labels
    print(f"{args.output} gets {right.sum()} of {right.size} held-out requests right")


if __name__ == "__main__":
    main()
