//! Taking messages from a work queue, only as many as are asked for.

use std::{pin::Pin, time::Duration};

use async_nats::{
    StatusCode, Subject, Subscriber,
    jetstream::consumer::{AckPolicy, Config},
};
use bytes::Bytes;
use futures_util::StreamExt;
use serde::de::IgnoredAny;
use serde_json::json;
use tokio::time::{Instant, timeout, timeout_at};

use super::{Bus, BusError, Store, feed::Delivery};

/// A message whose holder says nothing for this long is given to another.
const ACK_WAIT: Duration = Duration::from_secs(5);
const PROGRESS_INTERVAL: Duration = Duration::from_millis(1500);

/// How long one request for messages stays open.
const PULL_TIME: Duration = Duration::from_secs(2);

/// The server deletes a consumer that nobody has pulled from for this long. Idle ones slow every publish.
const IDLE_CONSUMER_LIFETIME: Duration = Duration::from_secs(20);

/// One process's share of the messages of one key.
pub struct Puller {
    bus: Bus,
    request_subject: Subject,
    inbox: Subject,
    messages: Subscriber,
    /// Messages asked for and not yet received, and when that request will have ended.
    owed: (usize, Instant),
}

/// A message that is ours until it is acknowledged or handed back.
pub struct Ticket {
    pub value: Bytes,
    pub revision: u64,
    /// 1 the first time. It starts again when a consumer is made anew, so it is only a hint.
    pub deliveries: u32,
    bus: Bus,
    reply: Subject,
}

impl Store {
    pub async fn puller(&self, key: &str) -> Result<Puller, BusError> {
        // A name may not hold `=`, and two that differ only in case would share a folder on some systems.
        let name = format!("{:032x}", crate::digest::digest(&[key.as_bytes()]));
        let config = Config {
            durable_name: Some(name.clone()),
            filter_subject: self.subject(key),
            ack_policy: AckPolicy::Explicit,
            ack_wait: ACK_WAIT,
            // A delayed message counts as pending, and must not keep others from being delivered.
            max_ack_pending: -1,
            max_waiting: 4096,
            // Its state on disk would be written for each acknowledgement, and losing it only redelivers what is left.
            memory_storage: true,
            inactive_threshold: IDLE_CONSUMER_LIFETIME,
            ..Default::default()
        };
        let (bus, consumer) = (self.bus(), format!("{}.{name}", self.0.stream));
        let request = json!({"stream_name": self.0.stream, "config": config});
        match bus.api::<IgnoredAny>(format!("CONSUMER.INFO.{consumer}"), &()).await {
            Err(BusError::Missing) => {
                bus.api::<IgnoredAny>(format!("CONSUMER.DURABLE.CREATE.{consumer}"), &request).await?
            }
            found => found?,
        };
        let inbox = bus.0.client.new_inbox();
        Ok(Puller {
            bus: bus.clone(),
            request_subject: bus.api_subject(format!("CONSUMER.MSG.NEXT.{consumer}")).into(),
            messages: bus.subscribe(inbox.clone()).await?,
            inbox: inbox.into(),
            owed: (0, Instant::now()),
        })
    }
}

impl Puller {
    /// Whether a request is open, so that [`Self::next`] will not make another.
    pub fn is_waiting(&self) -> bool {
        self.owed.0 > 0
    }

    /// The next message, asking for `wanted` of them if none are on their way. `None` when the request ran out.
    pub async fn next(&mut self, wanted: usize) -> Result<Option<Ticket>, BusError> {
        let mut link = self.bus.watch_link();
        if !self.is_waiting() {
            if !self.bus.is_connected() {
                return Err(BusError::Disconnected);
            }
            let request = format!(r#"{{"batch":{wanted},"expires":{}}}"#, PULL_TIME.as_nanos());
            let asking =
                self.bus.0.client.publish_with_reply(self.request_subject.clone(), self.inbox.clone(), request.into());
            asking.await.map_err(|error| BusError::Refused(error.to_string()))?;
            self.owed = (wanted, Instant::now() + PULL_TIME + Duration::from_secs(1));
        }
        // The request or its answer may be lost.
        let message = tokio::select! {
            biased;
            message = timeout_at(self.owed.1, self.messages.next()) => message.ok().flatten().ok_or(BusError::NoAnswer)?,
            _ = link.changed() => return Err(BusError::Disconnected),
        };
        match (message.status, message.reply) {
            (None, Some(reply)) => {
                self.owed.0 -= 1;
                let Delivery { count, revision, .. } = Delivery::parse(&reply).ok_or(BusError::NoAnswer)?;
                Ok(Some(Ticket {
                    value: message.payload,
                    revision,
                    deliveries: count as u32,
                    bus: self.bus.clone(),
                    reply,
                }))
            }
            (Some(StatusCode::TIMEOUT), _) => {
                self.owed.0 = 0;
                Ok(None)
            }
            _ => Err(BusError::Unavailable(message.description.unwrap_or("the consumer is gone".into()))),
        }
    }
}

/// None of these is confirmed: a lost one only brings the message back, and the record says what to do with it.
impl Ticket {
    pub async fn acknowledge(self) {
        self.answer(Bytes::from_static(b"+ACK")).await;
    }

    pub async fn hand_back(self, delay: Duration) {
        self.answer(format!(r#"-NAK {{"delay":{}}}"#, delay.as_nanos()).into()).await;
    }

    /// Keeps the message ours while `work` runs.
    pub async fn keep_during<T>(&self, mut work: Pin<&mut impl Future<Output = T>>) -> T {
        loop {
            match timeout(PROGRESS_INTERVAL, &mut work).await {
                Ok(done) => return done,
                Err(_) => Box::pin(self.answer(Bytes::from_static(b"+WPI"))).await,
            }
        }
    }

    async fn answer(&self, answer: Bytes) {
        if self.bus.is_connected() {
            let _ = self.bus.0.client.publish(self.reply.clone(), answer).await;
        }
    }
}
