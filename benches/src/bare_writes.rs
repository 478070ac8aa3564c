//! The floor under a keyed call: two JetStream writes of 1 KB, one after the other, and nothing else.
//!
//! `bare-writes PORT SECONDS` keeps 64 such pairs under way, and prints how many it finishes each second.

use std::{env, time::Duration};

use async_nats::jetstream::{self, message::PublishMessage};
use futures_util::future::try_join_all;
use hyper::body::Bytes;
use tokio::time::Instant;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), async_nats::Error> {
    let number = |position| env::args().nth(position).unwrap_or_default().parse::<u64>();
    let client = async_nats::connect(format!("127.0.0.1:{}", number(1)?)).await?;
    let bucket = r#"{"name": "floor", "subjects": ["floor.>"], "max_msgs_per_subject": 1, "discard": "new"}"#;
    client.request("$JS.API.STREAM.CREATE.floor", bucket.into()).await?;
    let server = jetstream::new(client);
    let replace = async |key: &str, value: Bytes, revision: u64| {
        let message = PublishMessage::build().payload(value).expected_last_subject_sequence(revision);
        Ok::<_, async_nats::Error>(server.send_publish(key.to_owned(), message).await?.await?.sequence)
    };
    let (record, length, started) = (Bytes::from(vec![b'x'; 1024]), Duration::from_secs(number(2)?), Instant::now());
    let write_pairs = async |writer: u32| {
        let mut pairs = 0_u32;
        while started.elapsed() < length {
            let key = format!("floor.{writer}-{pairs}");
            let revision = replace(&key, record.slice(..256), 0).await?;
            replace(&key, record.clone(), revision).await?;
            pairs += 1;
        }
        Ok::<_, async_nats::Error>(pairs)
    };
    let pairs: u32 = try_join_all((0..64).map(write_pairs)).await?.into_iter().sum();
    println!("{}", f64::from(pairs) / started.elapsed().as_secs_f64());
    Ok(server.delete_stream("floor").await.map(drop)?)
}
