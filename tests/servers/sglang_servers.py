"""Released SGLang servers on the CPU, and what SGLang's router does."""

import json
import random
import sys
import urllib.error
from pathlib import Path

from processes import MODEL, Process, free_port, open_url, until
from vllm_servers import background

SHIMS = Path(__file__).with_name("sglang_shims")
ENV = {
    "SGLANG_USE_CPU_ENGINE": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "HF_HUB_OFFLINE": "1",
    "DO_NOT_TRACK": "1",
    "SPINLANE_SECRET": "a secret of the tests",
}
OPTIONS = """--device cpu --dtype float32 --attention-backend torch_native --grammar-backend none
    --sampling-backend pytorch --context-length 1024 --max-total-tokens 512 --max-running-requests 8
    --num-reserved-decode-tokens 8 --disable-radix-cache --disable-overlap-schedule --sleep-on-idle
    --skip-server-warmup --disaggregation-decode-retraction-backup cpu_tensor --enable-metrics"""


class Server(Process):
    """`mode` is null, prefill or decode. With `launcher` it is the command for Mooncake."""

    def __init__(
        self, folder, mode, *options, model=MODEL, launcher=True, host="127.0.0.1",
        namespace=None, env=None,
    ):  # fmt: skip
        self.host, self.port, self.bootstrap_port = host, free_port(), free_port()
        self.url = f"http://{host}:{self.port}"
        self.folder = folder / f"{mode}-{self.port}"
        self.folder.mkdir()
        if launcher:
            command = [sys.executable, "-m", "spinlane.mooncake", "-m", "sglang.launch_server"]
        else:
            command = [Path(sys.executable).with_name("sglang"), "serve"]
        command += ["--model-path", model, "--host", host, "--port", self.port, *OPTIONS.split()]
        if mode != "null":
            command += ["--disaggregation-mode", mode]
            command += ["--disaggregation-transfer-backend", "mooncake" if launcher else "spinlane"]
            command += ["--disaggregation-bootstrap-port", self.bootstrap_port]
        ours = {
            "PYTHONPATH": str(SHIMS),
            "SGLANG_HOST_IP": host,
            "SPINLANE_TEST_FOLDER": str(self.folder) if mode == "prefill" else "",
        }
        super().__init__(
            [*command, *options], self.folder / "log", ENV | ours | (env or {}), namespace
        )

    def wait(self):
        self.wait_for(self.url + "/model_info")

    def metric(self, name, **labels):
        with open_url(self.url + "/metrics") as answer:
            lines = answer.read().decode().splitlines()
        marks = [f'{key}="{value}"' for key, value in labels.items()]
        lines = [line for line in lines if line.startswith(f"sglang:{name}{{")]
        return sum(float(line.split()[-1]) for line in lines if all(m in line for m in marks))

    def tokens_held(self):
        with open_url(self.url + "/v1/loads") as answer:
            return json.load(answer)["loads"][0]["num_used_tokens"]

    def wait_until_free(self):
        until(lambda: self.tokens_held() == 0, f"the pages of {self.folder.name}", patience=25)

    def freeze_at_next_write(self):
        (self.folder / "late-write-ended").unlink(missing_ok=True)
        (self.folder / "freeze").touch()

    def room(self):
        """What both halves of a request for this prefill server carry."""
        number = random.getrandbits(62)
        where = {"bootstrap_host": self.host, "bootstrap_port": self.bootstrap_port}
        return where | {"bootstrap_room": number, "rid": str(number)}

    def _generate(self, prompt, tokens, **fields):
        sampling = {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True}
        return open_url(
            self.url + "/generate", {"text": prompt, "sampling_params": sampling} | fields
        )

    def generate(self, prompt, tokens=8, **room):
        """The greedy tokens, or the text of the refusal."""
        try:
            with self._generate(prompt, tokens, **room) as answer:
                answer = json.load(answer)
        except urllib.error.HTTPError as error:
            return error.read().decode()
        reason = answer["meta_info"]["finish_reason"]
        return str(reason) if reason["type"] == "abort" else answer["output_ids"]

    def stream(self, prompt, tokens, **room):
        """The tokens so far, after each step."""
        with self._generate(prompt, tokens, stream=True, **room) as answer:
            for line in answer:
                if line.startswith(b"data: {"):
                    yield json.loads(line[6:])["output_ids"]

    def abort(self, room):
        open_url(self.url + "/abort_request", {"rid": room["rid"]}).close()


def route(prefill, decode, prompt, tokens=8):
    room = prefill.room()
    background.submit(prefill.generate, prompt, tokens, **room)
    return decode.generate(prompt, tokens, **room)
