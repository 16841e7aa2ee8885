"""Released vLLM servers on the CPU, tiny models for them, and what vLLM's Mooncake proxy does."""

import contextlib
import http.client
import json
import random
import shutil
import sys
import urllib.error
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from processes import MODEL, PATIENCE_S, Namespace, Process, free_port, open_url, until

ENV = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_LOG_STATS_INTERVAL": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "HF_HUB_OFFLINE": "1",
    "SPINLANE_SECRET": "a secret of the tests",
}
background = ThreadPoolExecutor(64)


class Server(Process):
    """`role` is single, prefill or decode. `launcher` is True for Mooncake's command, or "nixl"."""

    def __init__(
        self, folder, role, *options, model=MODEL, launcher=False, connector=None,
        extra=None, policy="fail", host="127.0.0.1", namespace=None, env=None,
    ):  # fmt: skip
        self.host, self.port, self.bootstrap_port = host, free_port(), free_port()
        self.url = f"http://{host}:{self.port}"
        self.folder = folder / f"{role}-{self.port}"
        self.folder.mkdir()
        module = "spinlane.nixl" if launcher == "nixl" else "spinlane.mooncake"
        command = [sys.executable, *(["-m", module] if launcher else [])]
        command += [Path(sys.executable).with_name("vllm"), "serve", model]
        command += ["--served-model-name=m", f"--host={host}", f"--port={self.port}"]
        command += ["--dtype=float32", "--enforce-eager", "--max-model-len=2048", "--block-size=32"]
        command += ["--max-num-seqs=8", "--kv-cache-memory-bytes=200000000", *options]
        command.append('--compilation-config={"custom_ops": ["none"]}')
        if role != "single":
            transfer = {
                "kv_connector": connector
                or ("MooncakeConnector" if launcher else "SpinlaneConnector"),
                "kv_role": {"prefill": "kv_producer", "decode": "kv_consumer"}[role],
                "kv_connector_extra_config": extra or {},
                "kv_load_failure_policy": policy,
            }
            command.append(f"--kv-transfer-config={json.dumps(transfer)}")
        ours = {
            "PYTHONPATH": ":".join([str(Path(__file__).with_name("vllm_plugins")), *sys.path]),
            "VLLM_HOST_IP": host,
            "VLLM_MOONCAKE_BOOTSTRAP_PORT": str(self.bootstrap_port),
            "VLLM_NIXL_SIDE_CHANNEL_HOST": host,
            "VLLM_NIXL_SIDE_CHANNEL_PORT": str(self.bootstrap_port),
            "VLLM_CACHE_ROOT": str(MODEL.with_name("vllm-cache")),
            "SPINLANE_TEST_FOLDER": "" if role == "single" else str(self.folder),
        }
        super().__init__(command, self.folder / "log", ENV | ours | (env or {}), namespace)

    def wait(self):
        self.wait_for(self.url + "/health")

    def metric(self, name, **labels):
        with open_url(self.url + "/metrics") as answer:
            lines = answer.read().decode().splitlines()
        marks = [f'{key}="{value}"' for key, value in labels.items()]
        lines = [line for line in lines if line.startswith(f"vllm:{name}{{")]
        return sum(float(line.split()[-1]) for line in lines if all(m in line for m in marks))

    def transfers(self, outcome):
        return self.metric("spinlane_transfers_total", outcome=outcome)

    def holds_blocks(self):
        return self.metric("kv_cache_usage_perc") > 0

    def wait_until_free(self):
        until(lambda: not self.holds_blocks(), f"the blocks of {self.folder.name}", patience=50)

    def freeze_at(self, point):
        """The server will freeze itself there; see vllm_plugins/breakpoints.py."""
        (self.folder / "late-write-ended").unlink(missing_ok=True)
        (self.folder / f"freeze-at-{point}").touch()

    def complete(self, prompt, tokens=8, params=None, **fields):
        """The greedy tokens, or the status of the refusal."""
        try:
            with open_url(
                self.url + "/v1/completions", body(prompt, tokens, params, **fields)
            ) as r:
                return json.load(r)["choices"][0]["token_ids"]
        except urllib.error.HTTPError as error:
            return error.code

    def stream(self, prompt, tokens, params=None):
        with open_url(self.url + "/v1/completions", body(prompt, tokens, params, stream=True)) as r:
            for line in r:
                if line.startswith(b"data: {"):
                    yield from json.loads(line[6:])["choices"][0]["token_ids"]

    def begin(self, prompt, tokens, params):
        """Sends a request. Closing the connection aborts it."""
        connection = http.client.HTTPConnection(self.host, self.port, timeout=PATIENCE_S)
        data = json.dumps(body(prompt, tokens, params))
        connection.request("POST", "/v1/completions", data, {"Content-Type": "application/json"})
        return connection


def body(prompt, tokens, params, **fields):
    return {
        "model": "m", "prompt": prompt, "max_tokens": tokens, "temperature": 0,
        "ignore_eos": True, "return_token_ids": True, "kv_transfer_params": params, **fields,
    }  # fmt: skip


class Proxy:
    """Like vLLM's, it asks for the engine id once, and sends both halves of a request at once."""

    def __init__(self, prefill, decode):
        self.prefill, self.decode = prefill, decode
        self.bootstrap = f"http://{prefill.host}:{prefill.bootstrap_port}"
        with open_url(self.bootstrap + "/query") as answer:
            self.engine_id = json.load(answer)["0"]["engine_id"]

    def halves(self):
        """The kv_transfer_params of one request, for prefill and for decode."""
        both = {"transfer_id": f"xfer-{uuid.uuid4()}"}
        both |= {"do_remote_decode": False, "do_remote_prefill": False}
        where = {"remote_bootstrap_addr": self.bootstrap, "remote_engine_id": self.engine_id}
        return both | {"do_remote_decode": True}, both | where | {"do_remote_prefill": True}

    def complete(self, prompt, tokens=8, **fields):
        to_prefill, to_decode = self.halves()
        first = background.submit(self.prefill.complete, prompt, 1, to_prefill, **fields)
        answer = self.decode.complete(prompt, tokens, to_decode, **fields)
        first.result()
        return answer

    def freeze_in(self, prompt, point):
        """Starts a request, and returns decode's connection once prefill has frozen there."""
        to_prefill, to_decode = self.halves()
        if point == "write":
            self.prefill.complete(prompt, 1, to_prefill)
        self.prefill.freeze_at(point)
        client = self.decode.begin(prompt, 8, to_decode)
        until(self.decode.holds_blocks, "decode to allocate blocks")
        if point == "compute":
            background.submit(self.prefill.complete, prompt, 1, to_prefill)
        until(self.prefill.is_frozen, "prefill to freeze")
        return client


@contextlib.contextmanager
def running(*servers):
    try:
        for server in servers:
            server.wait()
        yield servers
    finally:
        for server in servers:
            server.kill()


def across(namespace):
    """The keywords for a prefill server in the namespace, and for a decode server outside."""
    return {"host": Namespace.THERE, "namespace": namespace}, {"host": Namespace.HERE}


def story(seed, sentences):
    """About nine tokens a sentence."""
    nouns = ["cat", "river", "engine", "teacher", "planet", "garden", "violin", "castle", "doctor"]
    pick = random.Random(seed)
    return " ".join(
        f"The {pick.choice(nouns)} number {pick.randrange(100)} met the {pick.choice(nouns)}."
        for _ in range(sentences)
    )


_TINY = {
    "llama": {},
    "gemma2": {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 64}
    | {"attn_logit_softcapping": None, "final_logit_softcapping": None},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2, "block_auto_adjust_ff_dim": False}
    | {"conv_dim": 128, "block_dim": 128},
    "deepseek_v2": {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 32}
    | {"v_head_dim": 32, "q_lora_rank": None, "first_k_dense_replace": 4, "num_key_value_heads": 4},
}


def tiny_model(folder, kind):
    """Four layers of random weights, large enough that each token depends on all of its context."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {
        "vocab_size": 49152, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 4,
        "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 2048,
        "initializer_range": 0.2, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2,
    }  # fmt: skip
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **sizes | _TINY[kind])
    model = AutoModelForCausalLM.from_config(config)
    # Where the embeddings also make the logits, large ones would only repeat the last token.
    model.get_input_embeddings().weight.data *= 0.05
    model.save_pretrained(folder / kind)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(MODEL / name, folder / kind)
    return folder / kind
