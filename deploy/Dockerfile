# From the repository's root: docker build -f deploy/Dockerfile -t briskgate .
# For CUDA, or an architecture that the CPU kernels lack, add --target torch
ARG PYTHON_IMAGE=python:3.11.14-slim-bookworm

FROM ${PYTHON_IMAGE} AS wheel
WORKDIR /src
COPY pyproject.toml README.md LICENSE ./
COPY app app
RUN python -m pip wheel --no-deps --wheel-dir /wheel .

# The dependencies get layers of their own, which a change to the code leaves alone.
FROM ${PYTHON_IMAGE} AS base
ENV PATH=/opt/briskgate/bin:$PATH \
    PIP_NO_CACHE_DIR=1 \
    PIP_DISABLE_PIP_VERSION_CHECK=1 \
    HF_HOME=/models/huggingface \
    BRISKGATE_CACHE_DIR=/models/briskgate \
    BRISKGATE_DATA_DIR=/data \
    BRISKGATE_HOST=0.0.0.0
# A new named volume takes the owner of the folder that it is mounted on.
RUN useradd --uid 10001 --user-group --create-home briskgate \
    && install -d -o 10001 -g 10001 /models /data \
    && python -m venv /opt/briskgate
WORKDIR /opt/briskgate/lists
COPY constraints.txt pyproject.toml ./
RUN python -c 'import tomllib; p = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
extras = p["optional-dependencies"]; \
print(*p["dependencies"], *extras["otel"], sep="\n", file=open("base.txt", "w")); \
print(*extras["torch"], sep="\n", file=open("torch.txt", "w"))' \
    && pip install -c constraints.txt -r base.txt
EXPOSE 8000
# Without PULL, the first start downloads the model and compiles the kernels.
HEALTHCHECK --interval=10s --timeout=5s --start-period=15m \
    CMD ["python", "-c", "import http.client as h, os, sys; c = h.HTTPConnection('127.0.0.1', os.environ.get('BRISKGATE_PORT') or 8000); c.request('GET', '/ready'); sys.exit(c.getresponse().status != 200)"]
ENTRYPOINT ["briskgate"]
CMD ["serve"]

FROM base AS torch
# PyPI's torch brings the CUDA libraries. https://download.pytorch.org/whl/cpu has one without.
ARG TORCH_INDEX=https://pypi.org/simple
RUN pip install --no-deps --index-url "$TORCH_INDEX" -c constraints.txt torch \
    && pip install -c constraints.txt -r torch.txt
# torch would build some operators with Triton, which needs a C compiler. GKE mounts the driver
# in that folder, and leaves it to the image to look there.
ENV TORCH_DISABLE_NATIVE_JIT=1 \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64
COPY --from=wheel /wheel .
RUN pip install --no-deps ./*.whl
USER 10001
WORKDIR /data
ARG PULL=""
RUN [ -z "$PULL" ] || briskgate pull $PULL

FROM base AS light
COPY --from=wheel /wheel .
RUN pip install --no-deps ./*.whl
USER 10001
WORKDIR /data
# With --build-arg PULL="--model NAME", the image holds that model, ready to serve.
ARG PULL=""
RUN [ -z "$PULL" ] || briskgate pull $PULL
