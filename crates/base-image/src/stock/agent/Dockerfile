FROM scratch
ADD layer.tar /
HEALTHCHECK CMD docker info
CMD ["/sbin/init"]
