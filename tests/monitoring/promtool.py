"""Scrapes of a real router, read by Prometheus's own query engine. Each scrape counts as a minute."""

import asyncio
import json
import os
import shutil
from collections import defaultdict
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tests.support.paths import ROOT

MONITORING = ROOT / "configs/monitoring"
_UNPACKED = Path(os.environ.get("ADP_MONITORING") or Path.home() / ".cache" / "adp-monitoring") / "usr/bin/promtool"
_TARGET = {"job": "adp-router", "instance": "router:8081"}


class Scrapes:
    def __init__(self, router, folder, **target):
        self._router, self._folder, self._target = router, folder, _TARGET | target
        self._series = defaultdict(dict)
        self._minutes = 0

    async def take(self, minutes, each_minute=None):
        for _ in range(minutes):
            if each_minute is not None:
                await each_minute()
            for family in text_string_to_metric_families((await self._router.admin("/metrics")).body.decode()):
                for sample in family.samples:
                    labels = ",".join(
                        f"{key}={json.dumps(text)}" for key, text in (sample.labels | self._target).items()
                    )
                    self._series[f"{sample.name}{{{labels}}}"][self._minutes] = f"{sample.value:f}"
            self._minutes += 1

    async def assert_that(self, results):
        """After the last scrape, each query gives a 1 for each of its label sets, and nothing else."""
        series = [
            {"series": name, "values": " ".join(values.get(minute, "_") for minute in range(self._minutes))}
            for name, values in self._series.items()
        ]
        queries = [
            {
                "expr": query,
                "eval_time": f"{self._minutes - 1}m",
                "exp_samples": [{"labels": labels, "value": 1} for labels in label_sets],
            }
            for query, label_sets in results.items()
        ]
        test = {"interval": "1m", "input_series": series, "promql_expr_test": queries}
        path = self._folder / "test.json"
        path.write_text(json.dumps({"rule_files": [str(MONITORING / "alerts.yaml")], "tests": [test]}))
        process = await asyncio.create_subprocess_exec(
            shutil.which("promtool") or _UNPACKED,
            *("test", "rules", path),
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
        )
        output, _ = await process.communicate()
        assert process.returncode == 0, output.decode()
