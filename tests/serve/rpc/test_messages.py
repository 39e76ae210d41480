from moemesh.serve.rpc.messages import read_conversation, write_conversation
from moemesh.text.chat.messages import check_messages


def test_a_conversation_crosses_grpc_whole():
    call = {"id": "7", "function": {"name": "f", "arguments": {"a": 1}}}
    messages = [
        {"role": "system", "content": "Be brief.", "tools": [{"name": "f"}]},
        {"role": "user", "name": "Kari", "content": [{"type": "text", "text": "One."}, "Two."]},
        {"role": "assistant", "content": "Yes", "reasoning_content": "Hm.", "tool_calls": [call], "partial": True},
        {"role": "tool", "tool_call_id": "7", "content": "low"},
    ]
    assert check_messages(read_conversation(write_conversation(messages))) == check_messages(messages)
