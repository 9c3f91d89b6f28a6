"""Greedy decoding in each engine: python -m bench.support.decoders ENGINE MODEL THREADS CONTEXT

Run so, it decodes a few tokens and reports its memory. Each engine is imported where it is used.
"""

import itertools
import json
import sys
from pathlib import Path

import numpy as np

from bench.once import megabytes

MAX_LENGTH = 2048


def prompt_of(length):
    """Seeded token ids."""
    return np.random.default_rng(0).integers(1000, 30000, length).tolist()


class Jitnet:
    def __init__(self, path, threads):
        import jitnet as jn

        jn.set_threads(threads)
        self.decoder = jn.Decoder(path, MAX_LENGTH)

    def logits(self, prompt):
        """Those of the token that follows `prompt`, in a new text."""
        self.decoder.reset()
        return self.decoder([prompt]).numpy()[0]

    def tokens(self, prompt):
        """The tokens that follow `prompt`, in a new text."""
        self.decoder.reset()
        return self.decoder.generate(prompt, MAX_LENGTH)


class Stepping:
    """An engine whose `append(ids)` gives the next token's logits, from `length` tokens on."""

    def logits(self, prompt):
        self.length = 0
        return self.append(prompt)

    def tokens(self, prompt):
        logits = self.logits(prompt)
        while True:
            yield (token := int(logits.argmax()))
            logits = self.append([token])


class Onnxruntime(Stepping):
    """Past and present are bound to one buffer, as onnxruntime-genai binds them."""

    def __init__(self, path, threads):
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        self.session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        self.binding, self.buffers = self.session.io_binding(), []
        config = json.loads(Path(path).with_name("genai_config.json").read_text())["model"]
        heads, features = (config["decoder"][x] for x in ("num_key_value_heads", "head_size"))
        for name in (x.name for x in self.session.get_inputs() if x.name.startswith("past")):
            array = np.zeros((1, heads, MAX_LENGTH, features), np.float32)
            self.buffers.append(buffer := onnxruntime.OrtValue.ortvalue_from_numpy(array))
            self.binding.bind_ortvalue_input(name, buffer)
            self.binding.bind_ortvalue_output(name.replace("past_key_values", "present"), buffer)
        self.words = config["vocab_size"]

    def append(self, ids):
        self.length += len(ids)
        feeds = np.array([ids]), np.ones((1, self.length), np.int64)
        for name, array in zip(("input_ids", "attention_mask"), feeds, strict=True):
            self.binding.bind_cpu_input(name, array)
        logits = np.empty((1, len(ids), self.words), np.float32)
        self.binding.bind_output("logits", "cpu", 0, np.float32, logits.shape, logits.ctypes.data)
        self.session.run_with_iobinding(self.binding)
        return logits[0, -1]


class LlamaCpp(Stepping):
    flash_attention = False

    def __init__(self, path, threads):
        import llama_cpp

        settings = {"n_threads": threads, "n_threads_batch": threads, "n_batch": MAX_LENGTH}
        settings |= {"n_ctx": MAX_LENGTH, "flash_attn": self.flash_attention, "verbose": False}
        self.model, self.read = (
            llama_cpp.Llama(str(path), **settings),
            llama_cpp.llama_get_logits_ith,
        )

    def append(self, ids):
        if not self.length:
            self.model.reset()
        self.length += len(ids)
        self.model.eval(ids)
        return np.ctypeslib.as_array(self.read(self.model.ctx, -1), (self.model.n_vocab(),)).copy()


class LlamaCppFlash(LlamaCpp):
    flash_attention = True


def main():
    name, path, threads, context = sys.argv[1:]
    engine = {kind.__name__: kind for kind in (Jitnet, Onnxruntime, LlamaCpp)}[name]
    tokens = engine(path, int(threads)).tokens(prompt_of(int(context)))
    list(itertools.islice(tokens, 32))
    print(json.dumps({"peak": megabytes("VmHWM")}))


if __name__ == "__main__":
    main()
