"""The user case that needs the store."""

from tests.support.harness import scripted_server, tiny_text_model
from tests.support.scripted import ScriptedWorker
from tests.support.stored import jsonl
from tests.support.user_cases import CASES


async def test_batch_duplicate_id(tmp_path):
    case = CASES["batch-duplicate-id"]
    form = {"files": {"file": jsonl(case["input_lines"])}, "data": {"purpose": "batch"}}
    async with scripted_server(ScriptedWorker(tiny_text_model(tmp_path))) as server:
        file = (await server.client.post("/v1/files", **form)).json()
        body = case["request"] | {"input_file_id": file["id"]}
        batch = (await server.client.post(case["route"], json=body)).json()
    assert batch["status"] == "failed"
    assert [error["line"] for error in batch["errors"]["data"]] == [2]
    assert server.worker.prompts == []
