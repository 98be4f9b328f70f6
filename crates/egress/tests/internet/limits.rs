use std::time::{Duration, Instant};

use anyhow::Result;
use forkyard_egress::Config;
use futures::future::{join_all, try_join_all};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::guest::eventually;
use crate::servers::{ECHO, SITE};
use crate::world::{echoes, is_refusal, with_world};

#[test]
fn connections_past_the_limit_are_refused_until_one_ends() -> Result<()> {
    with_world(Config { connections: 3.try_into()?, ..Config::default() }, async |world| {
        let mut open = try_join_all((0..3).map(|_| world.tcp(SITE, ECHO))).await?;
        assert!(!world.reaches(SITE).await?);
        assert!(echoes(&mut open[0]).await);
        open.pop();
        eventually("room", async || Ok(world.tcp(SITE, ECHO).await.is_ok())).await
    })
}

/// However slow the machine is, a limit lets through no more than its burst and its rate allow.
#[test]
fn rates_are_bounded() -> Result<()> {
    let connections_per_second = 2.try_into()?;
    let queries_per_second = 2.try_into()?;
    let megabits_per_second = 8.try_into()?;
    let config = Config {
        connections_per_second,
        queries_per_second,
        megabits_per_second,
        ..Config::default()
    };
    with_world(config, async |world| {
        let began = Instant::now();
        let connections = join_all((0..40).map(|_| world.tcp(SITE, ECHO))).await;
        let answers = try_join_all((0..40).map(|_| world.resolve("site.test"))).await?;
        let allowed = 2..=(2.5 * (1.0 + began.elapsed().as_secs_f64())) as usize;
        let refused = connections.iter().filter(|it| it.as_ref().is_err_and(is_refusal)).count();
        assert!(allowed.contains(&(40 - refused)), "{refused}");
        assert!(allowed.contains(&answers.iter().filter(|it| *it != "Refused").count()));

        let stream = connections.into_iter().flatten().next().expect("two were allowed");
        let (mut from, mut to) = stream.into_split();
        let began = Instant::now();
        let sent = vec![0; 400_000];
        let mut echo = vec![0; 400_000];
        tokio::try_join!(to.write_all(&sent), from.read_exact(&mut echo))?;
        assert!(began.elapsed() > Duration::from_millis(500));
        Ok(())
    })
}
