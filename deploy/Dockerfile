# From the repository's root: docker build -f deploy/Dockerfile -t epaup .
# The image has both commands and no torch. For `epaup-rx serve --model`, add `peft` to EXTRAS.
FROM python:3.12-slim AS build
ARG EXTRAS=postgres
COPY . /source
RUN python -m venv /opt/epaup \
    && /opt/epaup/bin/pip install --no-cache-dir "/source[${EXTRAS}]"

FROM python:3.12-slim
RUN useradd --uid 10001 --home-dir /var/lib/epaup epaup \
    && install -d -o epaup -m 700 /var/lib/epaup \
    && install -d -o epaup /store
COPY --from=build /opt/epaup /opt/epaup
ENV PATH=/opt/epaup/bin:$PATH EPAUP_HOME=/var/lib/epaup
USER 10001
EXPOSE 7443
CMD ["epaup-tx", "serve", "--listen", "0.0.0.0:7443"]
