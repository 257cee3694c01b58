# From the repository's root: docker build --file deploy/Dockerfile --tag firstlight .

ARG BASE=debian:12-slim

FROM $BASE AS runtime
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates python3 \
    && rm -rf /var/lib/apt/lists/*

FROM runtime AS build
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ make python3-venv \
    && python3 -m venv /opt/firstlight
ENV PATH=/opt/firstlight/bin:$PATH PIP_NO_CACHE_DIR=1
WORKDIR /source

# PyPI's torch brings several GB of CUDA. A layer of its own outlives changes to the source.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
COPY constraints.txt .
RUN pip install --constraint constraints.txt --index-url "$TORCH_INDEX" --no-deps torch

ARG EXTRAS=media
COPY . .
RUN FIRSTLIGHT_REQUIRE_KERNELS=1 pip install --constraint constraints.txt ".[$EXTRAS]"

FROM runtime
RUN useradd --uid 10001 --user-group --home-dir /data --create-home --skel /dev/null firstlight
COPY --from=build /opt/firstlight /opt/firstlight
ENV PATH=/opt/firstlight/bin:$PATH HF_HOME=/data/huggingface FIRSTLIGHT_REPORT_FILE=/data/last-failure.txt
USER 10001:10001
WORKDIR /data
VOLUME /data
EXPOSE 8000
# Docker wants 1 for every failure.
HEALTHCHECK --start-period=30m --timeout=10s CMD firstlight wait 127.0.0.1:8000 --timeout 5 || exit 1
ENTRYPOINT ["firstlight"]
CMD ["--help"]
