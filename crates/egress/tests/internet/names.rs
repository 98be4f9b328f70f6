use anyhow::Result;
use forkyard_agent_protocol::egress::RESOLVER_IP;
use forkyard_egress::Config;
use hickory_resolver::proto::op::Message;
use hickory_resolver::proto::rr::RecordType;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::servers::{OTHER, PRIVATE, RESOLVER, SITE};
use crate::world::{ALL, ask, get, is_refusal, is_reset, query, with_world};

#[test]
fn the_resolver_answers_for_the_internet_and_hides_the_operators_network() -> Result<()> {
    with_world(Config::default(), async |world| {
        assert_eq!(world.resolve("Site.test").await?, format!("NoError {SITE}"));
        assert_eq!(world.resolve("absent.test").await?, "NXDomain");
        assert_eq!(world.resolve("inside.site.test").await?, "NoError");
        assert!(world.look_up("six.test", RecordType::AAAA).await?.answers.is_empty());
        world.look_up("7.7.168.192.in-addr.arpa", RecordType::PTR).await?;
        assert_eq!(world.log.count("six") + world.log.count("arpa"), 0);
        let garbage = ask(&world.udp(RESOLVER_IP, 53).await?, b"garbage").await;
        assert!(is_refusal(&garbage.unwrap_err()));

        assert!(world.look_up("site.test", RecordType::TXT).await?.metadata.truncation);
        let mut stream = world.tcp(RESOLVER_IP, 53).await?;
        let request = query("site.test", RecordType::TXT)?;
        stream.write_u16(request.len().try_into()?).await?;
        stream.write_all(&request).await?;
        let mut answer = vec![0; stream.read_u16().await?.into()];
        stream.read_exact(&mut answer).await?;
        assert_eq!(Message::from_vec(&answer)?.answers[0].data.to_string().len(), 800);
        Ok(())
    })
}

#[test]
fn dns_carries_nothing_out_of_a_closed_sandbox() -> Result<()> {
    with_world(Config::default(), async |world| {
        for allow in [&[][..], &["*.site.test"], &["203.0.113.10"]] {
            world.set(allow, &[ALL])?;
            for name in ["leak.other.test", "site.test", r"leak\.site.test"] {
                assert_eq!(world.resolve(name).await?, "Refused", "{name}");
            }
            let direct = query("leak.test", RecordType::A)?;
            assert!(is_refusal(&ask(&world.udp(RESOLVER, 53).await?, &direct).await.unwrap_err()));
            assert!(world.tls(OTHER, "other.test", &world.root).await.is_err());
        }
        assert_eq!(world.log.count("query"), 0);
        Ok(())
    })
}

#[test]
fn an_allowed_domain_leads_to_its_own_server_and_no_other() -> Result<()> {
    with_world(Config::default(), async |world| {
        world.set(&["site.test", "*.site.test"], &[ALL])?;
        // The guest names the site to another address, and gets the site.
        let mut secure = world.tls(OTHER, "api.site.test", &world.root).await?;
        assert_eq!(get(&mut secure, "api.site.test", "/").await?, "200");
        let mut plain = world.tcp(OTHER, 80).await?;
        assert_eq!(get(&mut plain, "SITE.test:80", "/").await?, "200");
        assert_eq!(get(&mut plain, "other.test", "/second").await?, "421");

        assert!(is_refusal(&world.tcp(SITE, 8080).await.unwrap_err()));
        assert_eq!(world.resolve("site.test").await?, format!("NoError {SITE}"));
        assert_eq!(get(&mut world.tcp(SITE, 8080).await?, "site.test:8080", "/").await?, "200");

        for host in ["other.test", "203.0.113.10", "inside.site.test"] {
            assert!(get(&mut world.tcp(SITE, 80).await?, host, "/").await.is_err(), "{host}");
        }
        let mut nameless = world.tcp(SITE, 443).await?;
        nameless.write_all(b"SSH-2.0-x\r\n").await?;
        assert!(is_reset(&mut nameless).await);
        let reached = |words: &str| world.log.count(words);
        assert_eq!([reached("tcp"), reached(&format!("tcp {SITE}")), reached("request")], [3; 3]);
        assert_eq!(reached(&PRIVATE.to_string()), 0);

        world.set(&["site.test"], &[ALL])?;
        assert!(is_reset(&mut secure).await);
        Ok(())
    })
}

#[test]
fn a_denied_domain_is_not_resolved_and_its_connections_end() -> Result<()> {
    with_world(Config::default(), async |world| {
        let mut earlier = world.tls(OTHER, "other.test", &world.root).await?;
        let mut disguised = world.tls(OTHER, "site.test", &world.root).await?;
        world.set(&[], &["other.test"])?;
        assert!(is_reset(&mut earlier).await);
        assert_eq!(world.resolve("other.test").await?, "Refused");
        assert!(world.tls(OTHER, "other.test", &world.root).await.is_err());
        assert!(get(&mut world.tcp(OTHER, 80).await?, "other.test", "/").await.is_err());
        assert_eq!(get(&mut disguised, "site.test", "/").await?, "200");

        // This connection gave an allowed name, but to an address of the guest's own choosing.
        world.set(&["site.test"], &[ALL])?;
        assert!(is_reset(&mut disguised).await);
        Ok(())
    })
}
