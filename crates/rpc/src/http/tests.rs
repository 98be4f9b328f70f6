//! Connections in memory, on a clock that the tests move.

use axum::routing::get;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::time::{Instant, sleep};

use super::*;

const TIMEOUTS: HeadTimeouts = HeadTimeouts::CLIENTS;
const LONG: Duration = Duration::from_secs(1000);
const LARGE_BYTES: usize = 1 << 20;

/// The preface of HTTP/2, with its SETTINGS frame.
const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";
/// HEADERS frames for `GET /` on stream 1, with and without the flag that ends them.
const WHOLE_HEADERS: &[u8] = b"\0\0\x06\x01\x05\0\0\0\x01\x82\x86\x84\x01\x01a";
const OPEN_HEADERS: &[u8] = b"\0\0\x06\x01\x01\0\0\0\x01\x82\x86\x84\x01\x01a";

async fn connect_and_send(bytes: &[u8]) -> DuplexStream {
    let slow = async || {
        sleep(LONG).await;
        "at last"
    };
    let app =
        Router::new().route("/", get(slow)).route("/large", get(async || vec![7; LARGE_BYTES]));
    let (mut client, server) = tokio::io::duplex(4096);
    tokio::spawn(serve_connection(Builder::new(TokioExecutor::new()), server, app, (), TIMEOUTS));
    client.write_all(bytes).await.unwrap();
    client
}

/// All that the server says, and how long it takes to close the connection.
async fn read_until_closed(mut client: impl AsyncRead + Unpin) -> (String, Duration) {
    let began = Instant::now();
    let mut answer = Vec::new();
    tokio::time::timeout(2 * LONG, client.read_to_end(&mut answer)).await.unwrap().unwrap();
    (String::from_utf8_lossy(&answer).into_owned(), began.elapsed())
}

#[tokio::test(start_paused = true)]
async fn a_first_head_that_never_ends_is_cut_off_in_either_version() {
    let open_headers = [PREFACE, OPEN_HEADERS].concat();
    for bytes in [b"", &PREFACE[..9], b"GET / HTTP/1.1\r\nHost:", PREFACE, &open_headers] {
        let (_, took) = read_until_closed(connect_and_send(bytes).await).await;
        assert!(
            (TIMEOUTS.first..=TIMEOUTS.first + SHUTDOWN_GRACE).contains(&took),
            "{bytes:?} {took:?}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_trickle_of_bytes_buys_no_time() {
    let (from_server, mut to_server) =
        tokio::io::split(connect_and_send(b"GET / HTTP/1.1\r\nA: ").await);
    tokio::spawn(async move {
        while to_server.write_all(b"a").await.is_ok() {
            sleep(Duration::from_secs(1)).await;
        }
    });
    assert!(read_until_closed(from_server).await.1 <= TIMEOUTS.first + SHUTDOWN_GRACE);
}

#[tokio::test(start_paused = true)]
async fn a_slow_answer_is_waited_for_and_the_head_after_it_is_not() {
    let http2 = [PREFACE, WHOLE_HEADERS].concat();
    for bytes in [b"GET / HTTP/1.1\r\n\r\nGET / HT".as_slice(), &http2] {
        let (answer, took) = read_until_closed(connect_and_send(bytes).await).await;
        assert!(answer.contains("at last"), "{answer:?}");
        assert!(
            (TIMEOUTS.next..=TIMEOUTS.next + SHUTDOWN_GRACE).contains(&(took - LONG)),
            "{took:?}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_client_that_is_slow_to_read_gets_all_of_its_answer() {
    let client = connect_and_send(b"GET /large HTTP/1.1\r\n\r\n").await;
    sleep(LONG).await;
    assert_eq!(read_until_closed(client).await.0.matches('\x07').count(), LARGE_BYTES);
}
