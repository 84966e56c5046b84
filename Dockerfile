# A worker for Beam's portable runners, such as Dataflow and Flink. This image has not been built or run.
ARG BEAM_VERSION=2.79.0
FROM apache/beam_python3.14_sdk:${BEAM_VERSION}
ARG BEAM_VERSION
COPY pyproject.toml README.md LICENSE /inkmill/
COPY handwriting /inkmill/handwriting
COPY inkmill /inkmill/inkmill
COPY models /inkmill/models
COPY ocr_eval /inkmill/ocr_eval
COPY pipeline /inkmill/pipeline
COPY recipes /inkmill/recipes
RUN pip install --no-cache-dir "/inkmill[s3]" gcsfs "apache-beam==${BEAM_VERSION}"
# Dataflow mounts the GPU's driver here. PyTorch's wheels bring the rest of CUDA 13, which needs driver 580 or later.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 OMP_NUM_THREADS=1
