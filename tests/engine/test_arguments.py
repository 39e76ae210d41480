from moemesh.engine.arguments import EngineArgs


def test_credentials_stay_out_of_the_repr():
    args = EngineArgs.from_keywords("https://host/model?signature=secret", {"storage_options": {"key": "secret"}})
    assert "secret" not in repr(args)
