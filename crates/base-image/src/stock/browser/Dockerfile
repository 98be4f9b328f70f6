FROM scratch
ADD layer.tar /
COPY --chmod=755 nginx.conf start.sh /etc/browser/
HEALTHCHECK CMD curl --silent --fail http://127.0.0.1:9222/json/list | grep about:blank
CMD ["/etc/browser/start.sh"]
