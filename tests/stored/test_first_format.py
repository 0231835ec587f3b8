"""The data as runs of format 1 saw it."""

from listings import labelled, parts, shard, table, touch


def test_runs_of_the_first_format_keep_their_data(in_folder_with_images):
    touch("set/Training/a/1.jpg", "set/Training/b/1.jpg", "set/Testing/a/1.jpg")
    assert parts("set", version=1)[1] is None
    labels = ["1", "1.0", "#N/A"]
    table("id,label,split", lambda i, _: f"{i},{labels[i % 3]},{'train' if i < 3 else 'test'}")
    train, val, _ = parts("x.csv", version=1)
    assert labelled(train) == [(f"{i}.jpg", labels[i % 3]) for i in range(6)] and val is None
    shard("x.tar", ["{}.cls", "{}.depth.png", "{}.jpg"])
    assert [parts("x.tar", version=v)[0].read(0) for v in (1, 2)] == [b"0 {}.depth.png", b"0 {}.jpg"]
