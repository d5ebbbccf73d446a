"""Writes the generated files, or with --check says which of them are out of date."""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path

import yaml
from grafana_foundation_sdk.cog.encoder import JSONEncoder

from generator import fleet, job, rules, sidecar

FOLDER = Path(__file__).parent.parent
NOTICE = "# Written by scripts/dashboards from dashboards/generator/rules.py.\n"


def generated_files() -> dict[Path, str]:
    boards = {"fleet": fleet.build(), "job": job.build(), "sidecar": sidecar.build()}
    files = {
        FOLDER / "grafana" / f"{name}.json": json.dumps(board, cls=JSONEncoder, indent=2) + "\n"
        for name, board in boards.items()
    }
    files[FOLDER / "prometheus" / "rules.yaml"] = NOTICE + yaml.dump(
        rules.build(), sort_keys=False, width=110
    )
    return files


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/dashboards", description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if a file would change")
    check = parser.parse_args().check
    for path, text in generated_files().items():
        if not check:
            path.write_text(text)
        elif not path.exists() or path.read_text() != text:
            sys.exit(f"{path} is out of date: run scripts/dashboards")


main()
