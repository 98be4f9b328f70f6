use anyhow::Result;
use forkyard_egress::{Config, Egress};
use tokio::io::AsyncReadExt;

use crate::servers::{OTHER, SITE};
use crate::world::{ALL, SEED, echoes, exchange, get, is_reset, status, with_world};

const RULES: [(&str, &str); 2] = [("*.site.test", "hush-1"), ("liar.test", "hush-1")];
const API: &str = "api.site.test";

/// The authority that a guest trusts, as another worker of its region makes it.
fn authority() -> Result<String> {
    let config = Config { resolvers: Some(Vec::new()), ..Config::default() };
    Ok(Egress::new(config, &SEED)?.authority().pem)
}

#[test]
fn a_rule_adds_its_header_for_its_domain_alone() -> Result<()> {
    with_world(Config::default(), async |world| {
        let mut earlier = world.tls(SITE, API, &world.root).await?;
        world.set_with_rules(&[], &[], &RULES)?;
        assert!(is_reset(&mut earlier).await);

        let mut api = world.tls(SITE, API, &authority()?).await?;
        let own = format!("GET / HTTP/1.1\r\nHost: {API}\r\nAuthorization: mine");
        assert_eq!(status(&mut api, &own).await?, "200");
        assert_eq!(get(&mut api, API, "/away").await?, "302");
        assert_eq!([world.log.count("hush-1"), world.log.count("mine")], [2, 0]);

        // These names get the real servers' certificates, and plain HTTP is left as it is.
        for (address, name) in [(OTHER, "other.test"), (SITE, "site.test")] {
            let mut stream = world.tls(address, name, &world.root).await?;
            assert_eq!(get(&mut stream, API, "/").await?, "200");
        }
        assert_eq!(get(&mut world.tcp(SITE, 80).await?, API, "/").await?, "200");
        assert_eq!(world.log.count("hush"), 2);

        world.set_with_rules(&[], &[], &[(API, "hush-2")])?;
        assert_eq!(get(&mut api, API, "/").await?, "200");
        world.set(&[], &[])?;
        assert_eq!(get(&mut api, API, "/").await?, "200");
        assert_eq!([world.log.count("hush-2"), world.log.count("hush")], [1, 3]);
        Ok(())
    })
}

#[test]
fn a_header_goes_to_no_other_site_and_to_no_unproved_server() -> Result<()> {
    with_world(Config::default(), async |world| {
        let ours = authority()?;
        world.set_with_rules(&[], &[], &RULES)?;
        for (head, refusal) in [
            ("GET / HTTP/1.1\r\nHost: other.test", "421"),
            ("GET / HTTP/1.1\r\nHost: api.site.test\r\nHost: other.test", "421"),
            ("GET / HTTP/1.1\r\nHost: other.test@api.site.test", "421"),
            ("GET / HTTP/1.1\r\nHost: api.site.test:8443", "421"),
            ("GET https://other.test/ HTTP/1.1\r\nHost: api.site.test", "421"),
            ("GET / HTTP/1.0", "421"),
            ("TRACE / HTTP/1.1\r\nHost: api.site.test", "405"),
            ("CONNECT other.test:443 HTTP/1.1\r\nHost: api.site.test", "405"),
        ] {
            assert_eq!(
                status(&mut world.tls(SITE, API, &ours).await?, head).await?,
                refusal,
                "{head}"
            );
        }
        let mut liar = world.tls(SITE, "liar.test", &ours).await?;
        let answer =
            exchange(&mut liar, "GET / HTTP/1.1\r\nHost: liar.test\r\n\r\n", "certificate");
        assert!(answer.await?.starts_with("HTTP/1.1 502"));

        // A rule grants nothing, and an allowed name cannot be turned to a private address.
        world.set_with_rules(&["inside.site.test"], &[ALL], &RULES)?;
        assert!(world.tls(SITE, API, &ours).await.is_err());
        assert!(world.tls(SITE, "inside.site.test", &ours).await.is_err());
        assert_eq!(world.log.count("request"), 0);
        Ok(())
    })
}

#[test]
fn bodies_stream_and_upgrades_pass() -> Result<()> {
    with_world(Config::default(), async |world| {
        let ours = authority()?;
        world.set_with_rules(&[API], &[ALL], &RULES)?;
        let mut api = world.tls(SITE, API, &ours).await?;
        let head =
            format!("POST /echo HTTP/1.1\r\nHost: {API}\r\nTransfer-Encoding: chunked\r\n\r\n");
        // Each piece comes back before the next is sent.
        exchange(&mut api, &(head + "3\r\none\r\n"), "one\r\n").await?;
        exchange(&mut api, "3\r\ntwo\r\n", "two\r\n").await?;
        exchange(&mut api, "0\r\n\r\n", "0\r\n\r\n").await?;

        let head = format!("GET /upgrade HTTP/1.1\r\nHost: {API}\r\nConnection: upgrade\r\n");
        let answer = exchange(&mut api, &(head + "Upgrade: echo\r\n\r\n"), "\r\n\r\n").await?;
        assert!(answer.starts_with("HTTP/1.1 101") && answer.contains("connection: upgrade"));
        assert!(echoes(&mut api).await);

        let mut once = world.tls(SITE, API, &ours).await?;
        let head = format!("GET / HTTP/1.1\r\nHost: {API}\r\nConnection: close\r\nUpgrade: h2c");
        assert_eq!(status(&mut once, &head).await?, "200");
        assert_eq!(once.read(&mut [0]).await?, 0);
        assert_eq!([world.log.count("hush-1"), world.log.count("h2c")], [3, 0]);

        world.set(&[], &[ALL])?;
        assert!(is_reset(&mut api).await);
        Ok(())
    })
}
