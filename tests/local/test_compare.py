from tests.support import program


def test_each_method_gets_a_time_or_says_why_not(warm_cli, home):
    result = warm_cli.json("compare", "--budget", "0.2s", "--", *program("layer.py"))
    assert [kernel["label"] for kernel in result["kernels"]] == ["matmul", "max"]
    for rows, winner in [
        *((k["methods"], k["winner"]) for k in result["kernels"]),
        (result["totals"], result["winner"]),
    ]:
        methods = {row["method"]: row for row in rows}
        assert list(methods) == ["raw", "heuristic", "tc", "beam", "mcts", "guided"]
        assert "does not apply" in methods.pop("tc")["note"]
        assert methods[winner]["seconds"] == min(row["seconds"] for row in methods.values())
    heavy = {row["method"]: row for row in result["kernels"][0]["methods"]}
    assert (heavy["raw"]["opts"], heavy["heuristic"]["trials"]) == ([], 0)
    assert all(heavy[name]["trials"] > 0 and heavy[name]["search_s"] > 0 for name in ("beam", "mcts", "guided"))
    assert result["labels"][0]["label"] == "matmul"
    assert not home.exists()


def test_one_kernel_with_its_ast_opts_and_source(warm_cli):
    text = warm_cli(
        "compare", "--methods", "raw,heuristic", "--kernel", "1", "--src", "--", *program("layer.py")
    ).stdout
    assert all(part in text for part in ("Kernel 1: max", "UOp.range", "// raw: no opts", "void ", "winner"))
    assert "matmul" not in text
