FROM python:3.11-slim

# On CUDA, PyTorch sends some operations to Triton, which compiles a little C.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -r /var/lib/apt/lists
RUN useradd --create-home --uid 1000 attnflow && install --directory --owner attnflow /cache

COPY . /src
RUN pip install --no-cache-dir --constraint /src/constraints.txt "/src[adapters]" && rm -r /src

USER attnflow
WORKDIR /home/attnflow
# Models, and the solver as compiled for this machine's processor.
ENV HF_HOME=/cache/huggingface NUMBA_CACHE_DIR=/cache/numba
VOLUME /cache

ENTRYPOINT ["attnflow"]
CMD ["--help"]
