"""llama-server has one chat template and one set of end tokens, which no request can change."""

from epaup.formats.chat import ChatFormat
from epaup_rx.engines.checks.questions import ABOUT_TEXT
from epaup_rx.engines.llamacpp.server import Server
from epaup_rx.engines.own_chat import OwnChat, read_own_chat
from epaup_rx.engines.protocol import StoredRelease
from epaup_rx.engines.remote import ASK_SECONDS, LOAD_SECONDS


class ChatCheck:
    """Every server has the same model and options, so each question is asked only once."""

    def __init__(self) -> None:
        self._served: ChatFormat | None = None
        self._ends_answers: dict[int, bool] = {}

    def compare(self, release: StoredRelease, server: Server) -> OwnChat:
        """The result refuses chats if the server would not answer them as the adapter expects."""
        if self._served is None:
            self._served = _served_format(server)
        chat = read_own_chat(release.label, release.path, self._served)
        if chat.templates:
            return chat.refusing(
                "its chat template is not llama-server's",
                "name its template's file in LLAMA_ARG_CHAT_TEMPLATE_FILE, for all adapters",
            )
        for name, text in chat.special_tokens.items():
            if name in self._served.templates["default"]:
                return chat.refusing(
                    f"llama-server's template would not use its {name}, {text!r}",
                    "serve it with vLLM or --model",
                )
        for token in sorted(chat.end_tokens):
            if token not in self._ends_answers:
                self._ends_answers[token] = _ends_an_answer(server, token)
            if not self._ends_answers[token]:
                return chat.refusing(
                    f"llama-server would not stop at its end token, {token}",
                    "serve it with vLLM or --model",
                )
        return chat


def _served_format(server: Server) -> ChatFormat:
    settings = server.upstream.call("/props", timeout=ASK_SECONDS).json()
    templates = {
        "default": settings.get("chat_template", ""),
        "tool_use": settings.get("chat_template_tool_use", ""),
    }
    special_tokens = {name: settings.get(name, "") for name in ("bos_token", "eos_token")}
    return ChatFormat(templates, special_tokens)


def _ends_an_answer(server: Server, token: int) -> bool:
    """It stops at more tokens than the GGUF names, so it is made to say this one."""
    options = {"max_tokens": 2, "logit_bias": [[token, 1000]], "lora": server.choice(None)}
    request = {**ABOUT_TEXT.body, **options}
    response = server.upstream.call(ABOUT_TEXT.route, request, timeout=LOAD_SECONDS)
    return bool(response.json()["choices"][0]["finish_reason"] == "stop")
