"""`make demo`: a trainer pod fine-tunes a model, and two vLLM pods serve the result."""

import json
import sys

from hack.kubectl import chat, get, install_operator, is_ready, kubectl, pods_of
from hack.lab import wait_until

QUESTION = "What is WeightSync?"
BOOT_WEIGHTS = "/models/smollm2"


def in_trainer(*command: str) -> str:
    return kubectl("exec", "deployment/demo-trainer", "--", *command)


def transformers_answer(checkpoint: str, question: str = QUESTION) -> str:
    return json.loads(in_trainer("python3", "/code/answer.py", checkpoint, question))


def serving_pods(count: int) -> list[dict]:
    pods = [pod for pod in pods_of("demo", "serve") if is_ready(pod)]
    return pods if len(pods) == count else []


def answers_match(expected: str) -> bool:
    answers = {pod["metadata"]["name"]: chat(pod, QUESTION) for pod in serving_pods(2)}
    for name, answer in {**answers, "transformers": expected}.items():
        print(f"  {name:29} {answer!r}")
    return [*answers.values()] == [expected] * 2


class Table:
    """Prints `kubectl get weightsync` whenever it changes."""

    def __init__(self) -> None:
        self._last: list[str] = []
        self._header = ""
        print("  $ kubectl get weightsync")

    def show(self) -> None:
        header, row = kubectl("get", "weightsync").splitlines()
        if row.split()[:-1] != self._last:  # the last column is the age
            self._last = row.split()[:-1]
            for line in [row] if header == self._header else [header, row]:
                print(f"  {line}")
            self._header = header


def main() -> None:
    sys.stdout.reconfigure(line_buffering=True)
    print("\n$ helm install weightsync charts/weightsync")
    install_operator()
    print("\n$ kubectl apply -k examples/demo")
    print(kubectl("apply", "-k", "examples/demo"))
    print("Starting two vLLM pods on the CPU. This takes a minute or two.")
    print("The resource is not Ready yet, because the trainer has saved nothing.")
    table = Table()
    wait_until(lambda: table.show() or serving_pods(2), "the vLLM pods", 900)
    print(f"\nBefore: {QUESTION}")
    before = transformers_answer(BOOT_WEIGHTS)
    right_before = answers_match(before)

    print("\nThe trainer fine-tunes the model and saves a checkpoint.")
    in_trainer("touch", "/checkpoints/start")
    table = Table()
    wait_until(lambda: table.show() or is_ready(get("weightsync", "demo")), "the update", 900)
    table.show()
    status = get("weightsync", "demo")["status"]
    for update in status["history"]:
        print(
            f"\n{update['version']} reached {update['pods']} pods in {update['seconds']:.1f} s,"
            f" paused them for {update['longestPause']:.1f} s, and is {update['evidence']}."
        )
    print(f"\nAfter: {QUESTION}")
    after = transformers_answer(f"/checkpoints/{status['current']['name']}")
    if not (answers_match(after) and right_before):
        sys.exit("\nerror: the pods do not answer as transformers does")
    if after == before:
        sys.exit("\nerror: training did not change the answer, so this proves nothing")
    print("\nBoth pods answer as transformers does with the trainer's checkpoint.")
    print("Removing the local cluster.")


if __name__ == "__main__":
    try:
        main()
    except (RuntimeError, TimeoutError) as error:
        sys.exit(f"error: {error}")
