//! Hints from one sidecar to whoever listens. They can be lost, so a listener also looks for itself.

use async_nats::Subscriber;
use bytes::Bytes;
use futures_util::StreamExt;

use super::{Bus, BusError};

pub struct Notices(Subscriber);

impl Bus {
    pub async fn announce(&self, topic: &str, notice: Bytes) {
        if self.is_connected() {
            let _ = self.0.client.publish(self.subject(format!("notice.{topic}")), notice).await;
        }
    }

    pub async fn notices(&self, topic: &str) -> Result<Notices, BusError> {
        self.subscribe(self.subject(format!("notice.{topic}"))).await.map(Notices)
    }
}

impl Notices {
    pub async fn next(&mut self) -> Bytes {
        match self.0.next().await {
            Some(notice) => notice.payload,
            None => std::future::pending().await,
        }
    }
}
