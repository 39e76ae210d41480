from tests.engine.conftest import chat_model, engine, shared_engine

__all__ = ["chat_model", "engine", "shared_engine"]
