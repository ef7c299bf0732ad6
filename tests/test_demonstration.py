from PIL import Image


def test_the_demo_catches_the_thief_and_certifies_the_substitute(cli, tmp_path):
    (tmp_path / "owner.key").write_text("an earlier run's")
    result = cli("demo", "--out", tmp_path, "--seed", 0, "--json").json
    assert result["stolen"]["match"] and not result["innocent"]["match"]
    before, after = (result[run]["certified_accuracy"][1] for run in ("unhardened", "hardened"))
    assert after["accuracy"] > max(0.8, before["accuracy"])
    assert Image.open(result["plot"]).width > 1000
    assert (tmp_path / "owner.key").read_text() == "an earlier run's"
