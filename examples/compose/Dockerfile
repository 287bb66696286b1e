FROM python:3.13-slim
RUN apt-get update && apt-get install -y --no-install-recommends git && rm -rf /var/lib/apt/lists/*
COPY pyproject.toml README.md LICENSE /source/
COPY harness /source/harness
COPY protocol /source/protocol
COPY schemas /source/schemas
RUN pip install --no-cache-dir "/source[codex,serve,postgres]" && useradd --create-home midturn
USER midturn
WORKDIR /home/midturn
RUN mkdir state
COPY examples/compose/midturn.toml .
# Each replica logs in to a Codex home of its own. Conversations travel through the database.
CMD ["sh", "-c", "printenv OPENAI_API_KEY | midturn login --api-key && exec env -u OPENAI_API_KEY midturn serve --config midturn.toml --host 0.0.0.0"]
