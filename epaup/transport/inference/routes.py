"""The routes that may be passed on to an engine.

Each takes a POST that names a `model`. Only what is listed is passed on, so an administrative
route that an engine gains later is refused too.
"""

OPENAI_ROUTES = ("/v1/completions", "/v1/chat/completions")
"""What every engine answers."""

FORM_ROUTES = ("/v1/audio/transcriptions", "/v1/audio/translations")
"""These take a multipart form. The others take JSON."""

INFERENCE_ROUTES = (
    *OPENAI_ROUTES,
    "/inference/v1/generate",
    "/v1/chat/completions/batch",
    "/v1/responses",
    "/v1/messages",
    "/cohere/v2/chat",
    "/v1/systemone",
    "/generative_scoring",
    # Embedding, classifying and ranking.
    "/v1/embeddings",
    "/v2/embed",
    "/pooling",
    "/classify",
    "/score",
    "/v1/score",
    "/rerank",
    "/v1/rerank",
    "/v2/rerank",
    # Between text and tokens.
    "/tokenize",
    "/detokenize",
    "/v1/messages/count_tokens",
    "/v1/completions/render",
    "/v1/chat/completions/render",
    "/v1/responses/render",
    "/v1/messages/render",
    "/v1/completions/derender",
    "/v1/chat/completions/derender",
    *FORM_ROUTES,
)
