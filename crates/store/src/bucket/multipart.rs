//! The requests about multipart uploads that object_store lacks: finding them again, and copying a range into one.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use http::{HeaderMap, HeaderValue, Method, header};
use http_body_util::{BodyExt, Limited};
use object_store::MultipartId;
use object_store::client::{HttpRequest, HttpRequestBody, HttpService};
use object_store::multipart::{MultipartStore, PartId};
use object_store::path::Path as Key;
use object_store::signer::{SignedUrlOptions, Signer};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::Trouble;
use super::transport::Transport;

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'.').remove(b'_').remove(b'~');
const SIGNED_FOR: Duration = Duration::from_secs(900);
const REPLY_BYTES: usize = 8 << 20;

pub(super) struct Multipart {
    pub parts: Arc<dyn MultipartStore>,
    pub transport: Transport,
    pub bucket: String,
    pub address: Address,
}

/// Where the URL of such a request comes from.
pub(super) enum Address {
    /// Cloud Storage, whose token the transport adds.
    Plain(String),
    Signed(Arc<dyn Signer>),
    None,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Uploads {
    #[serde(default)]
    upload: Vec<Upload>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Upload {
    key: String,
    upload_id: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Parts {
    #[serde(default)]
    part: Vec<Part>,
    #[serde(default)]
    is_truncated: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Part {
    part_number: usize,
    e_tag: String,
    size: u64,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Copied {
    e_tag: String,
}

fn lasting(error: impl ToString) -> Trouble {
    Trouble::Lasting(error.to_string())
}

impl Multipart {
    async fn ask<T: DeserializeOwned>(
        &self,
        method: Method,
        key: &Key,
        query: &[(&str, &str)],
        headers: HeaderMap,
    ) -> Result<T, Trouble> {
        let escaped = |text| utf8_percent_encode(text, ESCAPED);
        let url = match &self.address {
            Address::Plain(base) => {
                let query = Vec::from_iter(query.iter().map(|(name, it)| format!("{name}={}", escaped(it))));
                let path = format!("{}/{}", self.bucket, escaped(key.as_ref()));
                format!("{base}/{}?{}", path.trim_end_matches('/'), query.join("&"))
            }
            Address::Signed(signer) => {
                let mut options = SignedUrlOptions::new().with_query(query.iter().copied());
                options.signed_headers = headers.clone();
                signer.signed_url_opts(method.clone(), key, SIGNED_FOR, &options).await?.into()
            }
            Address::None => return Err(lasting("these settings do not allow that request")),
        };
        let mut request = HttpRequest::new(HttpRequestBody::empty());
        (*request.method_mut(), *request.uri_mut()) = (method, url.parse().map_err(lasting)?);
        *request.headers_mut() = headers;
        request.headers_mut().insert(header::CONTENT_LENGTH, 0.into());
        let failed = |source| object_store::Error::Generic { store: "the bucket", source };
        let reply = self.transport.call(request).await.map_err(|error| failed(error.into()))?;
        let body = Limited::new(reply.into_body(), REPLY_BYTES).collect().await.map_err(failed)?;
        // S3 may say 200 and then send an error.
        quick_xml::de::from_reader(&*body.to_bytes()).map_err(|error| Trouble::Passing(error.to_string()))
    }

    /// The first thousand in that folder.
    pub(super) async fn unfinished(&self, folder: &Key) -> Result<Vec<(Key, MultipartId)>, Trouble> {
        let prefix = format!("{folder}/");
        let query = [("uploads", ""), ("prefix", &*prefix)];
        let listed: Uploads = self.ask(Method::GET, &Key::default(), &query, HeaderMap::new()).await?;
        // These may be aborted, so no server is trusted to have heeded the prefix.
        let inside = listed.upload.into_iter().filter(|it| it.key.starts_with(&prefix));
        Ok(inside.filter_map(|it| Some((Key::parse(it.key).ok()?, it.upload_id))).collect())
    }

    /// With their sizes, counted from 0.
    pub(super) async fn arrived(
        &self,
        key: &Key,
        id: &str,
    ) -> Result<BTreeMap<usize, (PartId, u64)>, Trouble> {
        let mut parts = BTreeMap::<usize, _>::new();
        loop {
            let (count, after) = (parts.len(), parts.last_key_value().map_or(0, |(index, _)| index + 1));
            let query = [("uploadId", id), ("part-number-marker", &after.to_string())];
            let page: Parts = self.ask(Method::GET, key, &query, HeaderMap::new()).await?;
            parts.extend(page.part.into_iter().filter_map(|it| {
                Some((it.part_number.checked_sub(1)?, (PartId { content_id: it.e_tag }, it.size)))
            }));
            if !page.is_truncated || parts.len() == count {
                return Ok(parts);
            }
        }
    }

    /// Cloud Storage cannot, but it copies a whole object of any size.
    pub(super) fn copies_ranges(&self) -> bool {
        matches!(self.address, Address::Signed(_))
    }

    pub(super) async fn copy_range(
        &self,
        (from, range): (&Key, &Range<u64>),
        (key, id, index): (&Key, &str, usize),
    ) -> Result<PartId, Trouble> {
        let source = format!("{}/{}", self.bucket, utf8_percent_encode(from.as_ref(), ESCAPED));
        let range = format!("bytes={}-{}", range.start, range.end.saturating_sub(1));
        let mut headers = HeaderMap::new();
        headers.insert("x-amz-copy-source", HeaderValue::try_from(source).map_err(lasting)?);
        headers.insert("x-amz-copy-source-range", HeaderValue::try_from(range).map_err(lasting)?);
        let query = [("partNumber", &*(index + 1).to_string()), ("uploadId", id)];
        let copied: Copied = self.ask(Method::PUT, key, &query, headers).await?;
        Ok(PartId { content_id: copied.e_tag })
    }
}
