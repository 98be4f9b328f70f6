FROM base
ADD layer.tar /
# After the system's, whose own tools it would otherwise hide.
ENV PATH=$PATH:/opt/postgres/bin PGDATA=/var/lib/postgresql PGUSER=postgres
RUN install --directory --owner=user --group=user --mode=700 "$PGDATA"
USER user
WORKDIR /home/user
# It listens on loopback alone, which only the holder of the sandbox's token can reach.
RUN initdb --username=postgres --auth=trust --encoding=UTF8 --locale=C.UTF-8 --no-sync
HEALTHCHECK CMD psql --command='select 1'
CMD ["postgres"]
