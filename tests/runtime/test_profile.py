import gzip
import json


def operators(path):
    return {event["name"] for event in json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]}


def assert_step_two_is_traced(job, ranks):
    traces = sorted(job.folder.glob("run/profile/*/*"))
    assert [str(path.relative_to(job.folder)) for path in traces] == [
        f"run/profile/step_2/trainer-{rank}.json.gz" for rank in range(ranks)
    ]
    for path in traces:
        assert {"aten::argmax", "aten::_fused_adamw_"} <= operators(
            path
        )  # Sampling, on its own thread, and the update.


def test_a_trace_covers_generation_and_the_update_and_changes_no_weight(job):
    job.run("trainer.profile_steps=[2]")
    job.run(name="plain")
    assert_step_two_is_traced(job, 1)
    assert job.has_same_weights("run", "plain")


def test_a_trace_goes_to_its_own_folder_with_the_shapes_that_were_asked_for(job):
    settings = [f"trainer.profile_dir={job.folder}/traces", "trainer.profile_contents=[cpu,shapes]"]
    job.run("trainer.profile_steps=[1]", "trainer.total_training_steps=1", *settings)
    assert b"Input Dims" in gzip.decompress((job.folder / "traces/step_1/trainer-0.json.gz").read_bytes())
