# From the repository's root: docker build -f deploy/Dockerfile -t briskgate .
# For CUDA, add --build-arg TORCH_INDEX=https://pypi.org/simple
ARG PYTHON_IMAGE=python:3.11.14-slim-bookworm

FROM ${PYTHON_IMAGE} AS build
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
ENV PATH=/opt/briskgate/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /src
COPY constraints.txt pyproject.toml ./
RUN python -m venv /opt/briskgate \
    && /opt/briskgate/bin/pip install --no-deps --index-url "$TORCH_INDEX" -c constraints.txt torch
# The dependencies get a layer of their own, which a change to the code leaves alone.
RUN python -c 'import tomllib; p = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
print(*p["dependencies"], *p["optional-dependencies"]["otel"], sep="\n")' > requirements.txt \
    && pip install -c constraints.txt -r requirements.txt
COPY README.md LICENSE ./
COPY app app
RUN pip install --no-deps .

FROM ${PYTHON_IMAGE}
# A new named volume takes the owner of the folder that it is mounted on.
RUN useradd --uid 10001 --user-group --create-home briskgate \
    && install -d -o 10001 -g 10001 /models /data
COPY --from=build /opt/briskgate /opt/briskgate
ENV PATH=/opt/briskgate/bin:$PATH \
    HF_HOME=/models/huggingface \
    BRISKGATE_CACHE_DIR=/models/briskgate \
    BRISKGATE_DATA_DIR=/data \
    BRISKGATE_HOST=0.0.0.0
USER 10001
WORKDIR /data
# With --build-arg PULL="--model NAME", the image holds that model, ready to serve.
ARG PULL=""
RUN [ -z "$PULL" ] || briskgate pull $PULL
EXPOSE 8000
# Without that, the first start downloads the model and compiles the kernels.
HEALTHCHECK --interval=10s --timeout=5s --start-period=15m \
    CMD ["python", "-c", "import http.client as h, os, sys; c = h.HTTPConnection('127.0.0.1', os.environ.get('BRISKGATE_PORT') or 8000); c.request('GET', '/ready'); sys.exit(c.getresponse().status != 200)"]
ENTRYPOINT ["briskgate"]
CMD ["serve"]
