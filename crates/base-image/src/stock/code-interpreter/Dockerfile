FROM base
ADD layer.tar /
COPY --chmod=755 interpreter /opt/forkyard/interpreter
COPY --chmod=755 after-fork.sh /etc/forkyard/after-fork.d/00-interpreter
RUN install --directory --owner=user --group=user /run/interpreter
ENV PIP_BREAK_SYSTEM_PACKAGES=1
USER user
WORKDIR /home/user
HEALTHCHECK CMD test -e /dev/shm/interpreter-is-ready
CMD PYTHONPATH=/opt/forkyard exec python3 -P -m interpreter.server
