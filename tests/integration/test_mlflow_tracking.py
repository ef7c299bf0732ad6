"""Logging to MLflow's own SQLite store."""

import json
from pathlib import Path

import pytest
from helpers import grey, half_space

import certmark


@pytest.mark.parametrize("active", [False, True])
def test_a_result_is_logged_with_its_report(active, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/store.db")
    import mlflow

    model = certmark.load_model(half_space([1] * 4, 0.4).forward, classes=["a: <b>", "猫?"])
    how = {"noise": "gaussian:0.25", "radii": [2 / 255, 0.5], "draws": 1000, "attack": True}
    result = certmark.certify(model, (grey(4), [1, 1, 1, 0]), **how)
    if active:
        mlflow.start_run()
        mlflow.log_param("alpha", "the user's own")
    run = mlflow.get_run(result.log_to_mlflow())
    assert run.info.status == ("RUNNING" if active else "FINISHED")
    mlflow.end_run()
    assert run.data.metrics == result.metrics() and run.data.params["certmark.alpha"] == "0.001"
    assert run.data.metrics["certified_accuracy/0.00784314"] == 0.75
    folder = Path(mlflow.artifacts.download_artifacts(run_id=run.info.run_id), "certmark")
    assert "75.0% of 4 images" in (folder / "report.html").read_text("utf-8")
    assert json.loads((folder / "result.json").read_text())["smoothed_accuracy"] == 0.75
