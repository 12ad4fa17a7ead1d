"""The workloads of the speed comparison."""

import json
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.job import GRANITE, MODEL, SMOLVLM, Job
from benchmarks.sides import write_prompts


@dataclass(frozen=True)
class Workload:
    """GSM8K questions behind `examples` worked examples, drawn anew for each prompt.

    With a `staleness`, three prompts in four ask for a short answer, and grpojax samples in slices.
    SmolVLM instead describes a picture, which is new for each prompt.
    """

    prompts_per_step: int
    max_new_tokens: int
    examples: int
    staleness: int = 0
    model: str = MODEL
    lora_rank: int = 0

    def job(self, gsm8k: Path, folder: Path, steps: int, dtype: str, **options: Any) -> Job:
        """Write this workload's prompts beside `folder` and describe the job."""
        problems = [json.loads(line) for line in gsm8k.read_text().splitlines()]
        draws = random.Random(0)
        rows = []
        for number in range((steps + self.staleness) * self.prompts_per_step):
            if self.model == SMOLVLM:
                image = _drawn(folder.with_suffix(f".{number}.png"), draws)
                rows.append({"prompt": "Describe this picture in detail.", "image": image})
                continue
            asked, *shown = draws.sample(problems, self.examples + 1)
            shots = [f"Question: {p['question']}\nAnswer: {p['answer']}\n\n" for p in shown]
            wish = " Answer in one short sentence." * bool(self.staleness and number % 4)
            rows.append({"prompt": "".join(shots) + asked["question"] + wish})
        data = write_prompts(folder.with_suffix(".jsonl"), rows)
        shape = (self.prompts_per_step, 8, self.max_new_tokens, steps)
        return Job(
            str(folder), data, *shape, dtype, "noise", 1e-6, 0, options, self.model, self.lora_rank
        )


def _drawn(path: Path, draws: random.Random) -> str:
    from PIL import Image, ImageDraw

    picture = Image.new("RGB", (512, 512), "white")
    for _ in range(5):
        circle = *draws.choices(range(64, 448), k=2), 60
        colour = draws.choice(["red", "green", "blue", "orange"])
        ImageDraw.Draw(picture).regular_polygon(circle, draws.choice([3, 4, 60]), fill=colour)
    picture.save(path)
    return str(path)


WORKLOADS = {
    "short": Workload(prompts_per_step=4, max_new_tokens=64, examples=0),
    "long_prompt": Workload(prompts_per_step=2, max_new_tokens=64, examples=4),
    "long_completion": Workload(prompts_per_step=2, max_new_tokens=384, examples=0),
    "long_tail": Workload(prompts_per_step=4, max_new_tokens=512, examples=0, staleness=4),
    "experts": Workload(2, max_new_tokens=64, examples=0, model=GRANITE, lora_rank=16),
    "images": Workload(prompts_per_step=2, max_new_tokens=64, examples=0, model=SMOLVLM),
}
