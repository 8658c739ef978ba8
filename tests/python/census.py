"""Shares a tiny random model of each Transformers architecture by every route, against plain from_pretrained().

Run it with `tests/python/run --census`. Each step has a process of its own that has built no model before, as a new
worker has. The results that must be equal, bit for bit, are the outputs with their hidden states, and generate().

one-liner   gpupool.transformers.from_pretrained(), in a second worker
converted   the same, with dtype=torch.bfloat16
attach      a model on the meta device, attached to the bundle that attach_or_load() published from the plain model
file        a model that was built on the CPU, attached to the bundle that `gpupoolctl load` made of the folder

It fails if any route is wrong or crashes, or if the one-liner is exact and shared for under 95% of the architectures.
"""

import argparse
import collections
import contextlib
import gc
import hashlib
import multiprocessing
import os
import random
import sys
import tempfile
import warnings

os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "OMP_NUM_THREADS": "1"}

import gpupool
import gpupool.transformers
import tiny_models
import torch
import transformers
from support import ctl

FORK = multiprocessing.get_context("fork")
ROUTES = ("one-liner", "converted", "attach", "file")
GOOD, ACCEPTED = "exact and shared", ("exact, not shared", "refused")
FEWEST, TARGET = 100, 0.95
PATIENCE_S = 120


def in_a_new_process(action, *arguments):
    """Gives "ok" and the result, or "refused" or "CRASHED" and the reason."""

    def run():
        try:
            theirs.send(("ok", action(*arguments)))
        except gpupool.Error as error:
            theirs.send(("refused", str(error)))
        except Exception as error:
            theirs.send(("CRASHED", repr(error)))

    ours, theirs = FORK.Pipe()
    process = FORK.Process(target=run)
    process.start()
    theirs.close()
    try:
        return ours.recv() if ours.poll(PATIENCE_S) else ("CRASHED", "no answer")
    except EOFError:
        process.join()
        return "CRASHED", f"exit status {process.exitcode}"
    finally:
        process.kill()
        process.join()


def digest(value):
    if isinstance(value, torch.Tensor):
        data = value.detach().reshape(-1).contiguous().clone().view(torch.uint8).numpy()
        return str(value.dtype), tuple(value.shape), hashlib.sha256(data).hexdigest()
    if isinstance(value, dict):
        return {key: digest(each) for key, each in value.items()}
    return list(map(digest, value)) if isinstance(value, list | tuple) else type(value).__name__


@torch.no_grad()
def behaviour(model):
    inputs = tiny_models.inputs_for(model)
    torch.manual_seed(2)
    results = digest(dict(model(**inputs, output_hidden_states=True, return_dict=True)))
    if model.can_generate():
        results["generation config"] = model.generation_config.repetition_penalty
        inputs.pop("decoder_input_ids", None)
        try:
            results["generate"] = digest(model.generate(**inputs, max_new_tokens=4))
        except Exception as error:  # as it may with the plain model
            results["generate"] = type(error).__name__
    return results


def whole(model):
    """The one-liner promises the whole object, and not only its results."""
    tensors = {name: (digest(each), each.stride(), each.requires_grad) for name, each in model.named_parameters()}
    configs = [getattr(model, name, None) for name in ("config", "generation_config")]
    return behaviour(model) | {"weights": tensors, "configs": [each and each.to_dict() for each in configs]}


class Architecture:
    def __init__(self, name, folder):
        self.name, self.folder, self.auto = name, folder, tiny_models.auto_class(name)

    def save(self):
        torch.manual_seed(0)
        tiny_models.build(self.name).save_pretrained(self.folder)

    def plain(self, options):
        return whole(self.auto.from_pretrained(self.folder, **options))

    def one_liner(self, options, is_second):
        model = gpupool.transformers.from_pretrained(self.auto, self.folder, **options)
        if is_second:
            is_shared = gpupool.torch.is_shared(model) and not gpupool.torch.bundle_of(model).created
            return whole(model), is_shared

    def publish(self):
        gpupool.connect().open_or_publish("attach", lambda: self.auto.from_pretrained(self.folder))

    def attach(self, name, device):
        with torch.device(device):
            model = self.auto.from_config(transformers.AutoConfig.from_pretrained(self.folder))
        if name == "file" and model.can_generate():  # a weights file does not have it
            model.generation_config = model.generation_config.from_pretrained(self.folder)
        gpupool.torch.attach(model, gpupool.connect().open_bundle(name))
        is_shared = gpupool.torch.is_shared(model)
        return behaviour(model), is_shared

    def verdicts(self):
        """Empty if the plain model cannot be built, loaded or run, or gives two results."""
        if in_a_new_process(self.save)[0] != "ok":
            return {}
        verdicts = {}
        for route, options in ("converted", {"dtype": torch.bfloat16}), ("one-liner", {}):
            status, expected = plain = in_a_new_process(self.plain, options)
            if status == "ok":
                first = in_a_new_process(self.one_liner, options, False)
                found = in_a_new_process(self.one_liner, options, True) if first[0] == "ok" else first
                verdicts[route] = judge(found, expected)
                if verdicts[route][0] == "WRONG" and in_a_new_process(self.plain, options) != plain:
                    return {}
        if status != "ok":
            return {}
        published = in_a_new_process(self.publish)
        found = in_a_new_process(self.attach, "attach", "meta") if published[0] == "ok" else published
        verdicts["attach"] = judge(found, expected)
        ctl("load", self.folder, "--name", "file")
        verdicts["file"] = judge(in_a_new_process(self.attach, "file", "cpu"), expected)
        return verdicts


def judge(found, expected):
    status, result = found
    if status != "ok":
        return status, result
    observed, is_shared = result
    optional = ("weights", "configs")
    keys = [key for key in expected | observed if key in observed or key not in optional]
    if differing := [key for key in keys if observed.get(key) != expected.get(key)]:
        return "WRONG", ", ".join(differing)
    return (GOOD if is_shared else "exact, not shared"), ""


def examine(name):
    with contextlib.suppress(Exception):  # imported once, and not in each step
        tiny_models.auto_class(name)._model_mapping[transformers.CONFIG_MAPPING[name]]
    with tempfile.TemporaryDirectory() as folder, gpupool.local_daemon(max_size="2GiB"):
        return Architecture(name, folder).verdicts()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="architectures, such as llama; by default all")
    parser.add_argument("--sample", type=int, help="stop after so many, in a random order")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    gc.freeze()

    names = options.names or tiny_models.architectures()
    if options.sample:  # by each name's own draw, so that a new architecture does not change the rest of the sample
        names.sort(key=lambda name: random.Random(f"{options.seed} {name}").random())
    counts, examined, unbuilt = {route: collections.Counter() for route in ROUTES}, 0, 0
    for name in names:
        verdicts = examine(name)
        examined, unbuilt = examined + bool(verdicts), unbuilt + (not verdicts)
        for route, (verdict, reason) in verdicts.items():
            counts[route][verdict] += 1
            if verdict != GOOD:
                print(f"{name}, {route}: {verdict} {reason:.200}", flush=True)
        if examined == options.sample:
            break

    print(f"Transformers {transformers.__version__}: {examined} architectures; {unbuilt} more have no tiny plain model")
    for route, verdicts in counts.items():
        print(f"{route}: " + ", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common()))
    is_safe = all(verdict in (GOOD, *ACCEPTED) for verdicts in counts.values() for verdict in verdicts)
    are_enough = examined >= (options.sample or len(options.names) or FEWEST)
    sys.exit(not (is_safe and are_enough and counts["one-liner"][GOOD] >= TARGET * examined))


if __name__ == "__main__":
    main()
