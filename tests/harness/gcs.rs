//! A mock of Cloud Storage's XML API and of the metadata server, on loopback. It checks the bearer token.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard};

use axum::body::{Body, Bytes};
use axum::extract::{Query, Request};
use axum::http::request::Parts;
use axum::response::Response;
use base64::Engine;
use futures_util::{StreamExt, stream};

use super::block_on;

pub const IDENTITY: &str = "trainer@p.invalid";
const PAGE: usize = 3;

/// What becomes of one request.
#[derive(Clone)]
pub enum Fault {
    None,
    Status(u16),
    /// The connection ends after half of the body.
    Cut,
    /// The body stops after its first half.
    Stall,
    /// One byte is wrong.
    Damage,
    /// The object gets this content first.
    Replace(Bytes),
    /// The token in hand expires first.
    Expire,
    /// The body comes a byte at a time, until [`Storage::is_slow`] is unset.
    Trickle,
    /// The work is done, but the answer is a 503.
    LoseReply,
}

#[derive(Default)]
pub struct Storage {
    /// Of the bucket `b`, with their generations.
    pub objects: BTreeMap<String, (Bytes, u32)>,
    /// For the next requests whose "METHOD name" has these words, in turn.
    pub faults: Vec<(&'static str, VecDeque<Fault>)>,
    /// For every such request after those.
    pub lasting: Option<(&'static str, Fault)>,
    pub is_slow: bool,
    pub token: u32,
    /// Each is "METHOD name range". A listing's method is LIST, and a copy's COPY. Those of a multipart upload
    /// are BEGIN, PART (with its number for a range), COMPLETE and ABORT, and UPLOADS and PARTS for its listings.
    pub requests: Vec<String>,
    /// The unfinished multipart uploads by id, with their names and parts.
    pub uploads: BTreeMap<String, (String, BTreeMap<u32, Bytes>)>,
}

#[derive(Clone)]
pub struct Gcs {
    pub url: String,
    storage: Arc<Mutex<Storage>>,
}

fn reply(status: u16, body: impl Into<Body>) -> Response {
    Response::builder().status(status).header("etag", "\"any\"").body(body.into()).unwrap()
}

fn error(status: u16) -> Response {
    reply(status, format!("<Error><Code>Mock</Code><Message>the mock says {status}</Message></Error>"))
}

impl Storage {
    pub fn put(&mut self, name: &str, content: impl Into<Bytes>) {
        let generation = self.objects.get(name).map_or(1, |(_, generation)| generation + 1);
        self.objects.insert(name.into(), (content.into(), generation));
    }

    fn next_fault(&mut self, request: &str) -> Fault {
        let mut queues = self.faults.iter_mut().filter(|(words, _)| request.contains(words));
        let lasting = self.lasting.clone().filter(|(words, _)| request.contains(words));
        queues
            .find_map(|(_, queue)| queue.pop_front())
            .or(lasting.map(|(_, fault)| fault))
            .unwrap_or(Fault::None)
    }

    fn multipart(
        &mut self,
        method: &str,
        name: &str,
        query: &BTreeMap<String, String>,
        body: Bytes,
    ) -> Response {
        let xml = |inside: String| reply(200, format!("<Result>{inside}</Result>"));
        if method == "BEGIN" {
            let id = format!("upload+{}", self.requests.len());
            self.uploads.insert(id.clone(), (name.into(), BTreeMap::new()));
            return xml(format!("<UploadId>{id}</UploadId>"));
        } else if method == "UPLOADS" {
            let inside = self.uploads.iter().filter(|(_, (name, _))| name.starts_with(&query["prefix"]));
            let entries = inside.map(|(id, (name, _))| {
                format!("<Upload><Key>{name}</Key><UploadId>{id}</UploadId></Upload>")
            });
            return xml(entries.collect());
        }
        let Some((_, parts)) = self.uploads.get_mut(&query["uploadId"]) else { return error(404) };
        let etag = |number: &u32| format!("\"p{number}\"");
        match method {
            "PART" => {
                let number = query["partNumber"].parse().unwrap();
                parts.insert(number, body);
                return Response::builder().header("etag", etag(&number)).body(Body::empty()).unwrap();
            }
            "PARTS" => {
                let mut rest = parts.range(query["part-number-marker"].parse::<u32>().unwrap() + 1..);
                let page = String::from_iter(rest.by_ref().take(PAGE).map(|(number, part)| {
                    let (etag, size) = (etag(number), part.len());
                    format!(
                        "<Part><PartNumber>{number}</PartNumber><ETag>{etag}</ETag><Size>{size}</Size></Part>"
                    )
                }));
                return xml(format!("{page}<IsTruncated>{}</IsTruncated>", rest.next().is_some()));
            }
            "COMPLETE" => {
                let text = String::from_utf8_lossy(&body);
                let named = text.split("<ETag>").skip(1).map(|rest| rest.split('<').next().unwrap());
                if !named.eq(parts.keys().map(etag)) {
                    return error(400);
                }
                let content = Vec::from_iter(parts.values().map(|part| &part[..])).concat();
                self.put(name, content);
            }
            _ => {}
        }
        self.uploads.remove(&query["uploadId"]);
        xml("<ETag>any</ETag>".into())
    }

    fn list(&self, query: &BTreeMap<String, String>) -> Response {
        let parameter = |name| query.get(name).cloned().unwrap_or_default();
        let after = parameter("continuation-token").max(parameter("start-after"));
        let all =
            self.objects.iter().filter(|(name, _)| name.starts_with(&parameter("prefix")) && **name > after);
        let folder_of = |name: &str| {
            let depth = parameter("prefix").len();
            let end = name.get(depth..)?.find('/').filter(|_| query.contains_key("delimiter"))?;
            Some(format!("<CommonPrefixes><Prefix>{}</Prefix></CommonPrefixes>", name.get(..=depth + end)?))
        };
        let folders = BTreeSet::from_iter(all.clone().filter_map(|(name, _)| folder_of(name)));
        let page: Vec<_> = all.filter(|(name, _)| folder_of(name).is_none()).take(PAGE).collect();
        let entry = |(name, (content, generation)): &(&String, &(Bytes, u32))| {
            format!(
                "<Contents><Key>{name}</Key><Generation>{generation}</Generation><ETag>\"g{generation}\"</ETag>\
                 <LastModified>2024-01-01T00:00:00.123Z</LastModified><Size>{}</Size></Contents>",
                content.len()
            )
        };
        let next = page
            .get(PAGE - 1)
            .map(|(name, _)| format!("<NextContinuationToken>{name}</NextContinuationToken>"));
        let entries: String = page.iter().map(entry).chain(folders).chain(next).collect();
        reply(
            200,
            format!("<?xml version='1.0' encoding='UTF-8'?><ListBucketResult>{entries}</ListBucketResult>"),
        )
    }
}

impl Gcs {
    pub fn start() -> Self {
        let socket = paceline_support::listener::bind("127.0.0.1:0".parse().unwrap()).unwrap();
        let gcs = Self { url: format!("http://{}", socket.local_addr().unwrap()), storage: Arc::default() };
        let mock = gcs.clone();
        let handle = async move |request: Request| {
            let (head, body) = request.into_parts();
            mock.answer(&head, axum::body::to_bytes(body, usize::MAX).await.unwrap_or_default())
        };
        let serve = async move {
            let socket = tokio::net::TcpListener::from_std(socket).unwrap();
            axum::serve(socket, axum::Router::new().fallback(handle)).await
        };
        std::thread::spawn(|| block_on(serve));
        gcs
    }

    /// They send every request for Google here.
    pub fn options(&self) -> String {
        format!("--gcs-url {0} --google-metadata-url {0} --google-token-url {0}/token", self.url)
    }

    pub fn storage(&self) -> MutexGuard<'_, Storage> {
        self.storage.lock().unwrap()
    }

    pub fn requests(&self, start: &str) -> Vec<String> {
        self.storage().requests.iter().filter(|request| request.starts_with(start)).cloned().collect()
    }

    /// The text of the one object whose name ends so.
    pub fn text(&self, end: &str) -> Result<String, String> {
        let storage = self.storage();
        let found = storage.objects.iter().find(|(name, _)| name.ends_with(end));
        let (_, (content, _)) = found.ok_or(format!("no {end} among {:?}", storage.objects.keys()))?;
        Ok(String::from_utf8_lossy(content).into())
    }

    fn answer(&self, request: &Parts, body: Bytes) -> Response {
        let mut storage = self.storage();
        let header = |name| request.headers.get(name).map(|value| value.to_str().unwrap());
        let path = percent_encoding::percent_decode_str(request.uri.path()).decode_utf8().unwrap();
        let token = format!(r#"{{"access_token": "token-{}", "expires_in": 3600}}"#, storage.token);
        match path.strip_prefix("/computeMetadata/v1/instance/service-accounts/default/") {
            Some(_) if header("metadata-flavor") != Some("Google") => return error(403),
            Some("email") => return reply(200, IDENTITY),
            Some("token") => return reply(200, token),
            _ if path == "/token" => return reply(200, token),
            _ => {}
        }
        let Query(query) = Query::<BTreeMap<String, String>>::try_from_uri(&request.uri).unwrap();
        let (bucket, name) =
            path.trim_start_matches('/').split_once('/').unwrap_or((path.trim_start_matches('/'), ""));
        let (has, source) = (|name| query.contains_key(name), header("x-goog-copy-source"));
        let method = match request.method.as_str() {
            _ if has("list-type") => "LIST",
            "POST" if has("uploads") => "BEGIN",
            "GET" if has("uploads") => "UPLOADS",
            "PUT" if has("uploadId") => "PART",
            "GET" if has("uploadId") => "PARTS",
            "POST" if has("uploadId") => "COMPLETE",
            "DELETE" if has("uploadId") => "ABORT",
            "PUT" if source.is_some() => "COPY",
            method => method,
        };
        let range = header("range").or(query.get("partNumber").map(String::as_str));
        let line = format!("{method} {name} {}", range.unwrap_or_default());
        let fault = storage.next_fault(&line);
        storage.requests.push(line.trim().into());
        match &fault {
            Fault::Status(status) => return error(*status),
            Fault::Expire => storage.token += 1,
            Fault::Replace(content) => storage.put(name, content.clone()),
            _ => {}
        }
        let response = match method {
            _ if header("authorization") != Some(&format!("Bearer token-{}", storage.token)) => error(401),
            _ if bucket != "b" => error(404),
            "LIST" => storage.list(&query),
            "PUT" | "PART" if matches!(fault, Fault::Stall) => {
                reply(503, Body::from_stream(stream::pending::<std::io::Result<Bytes>>()))
            }
            "PUT" => {
                storage.put(name, body);
                reply(200, "")
            }
            "BEGIN" | "UPLOADS" | "PART" | "PARTS" | "COMPLETE" | "ABORT" => {
                storage.multipart(method, name, &query, body)
            }
            "COPY" => {
                let source = percent_encoding::percent_decode_str(source.unwrap()).decode_utf8().unwrap();
                let found = storage.objects.get(source.strip_prefix("b/").unwrap()).cloned();
                found.map(|(content, _)| storage.put(name, content)).map_or(error(404), |()| reply(200, ""))
            }
            "DELETE" => storage.objects.remove(name).map_or(error(404), |_| reply(204, "")),
            _ => storage.objects.get(name).map_or(error(404), |(content, generation)| {
                self.object(content, *generation, (header("range"), header("if-match")), &fault)
            }),
        };
        if matches!(fault, Fault::LoseReply) { error(503) } else { response }
    }

    fn object(
        &self,
        content: &Bytes,
        generation: u32,
        (range, if_match): (Option<&str>, Option<&str>),
        fault: &Fault,
    ) -> Response {
        let etag = format!("\"g{generation}\"");
        if if_match.is_some_and(|wanted| wanted != etag) {
            return error(412);
        }
        let crc =
            base64::engine::general_purpose::STANDARD.encode(crc_fast::crc32_iscsi(content).to_be_bytes());
        let mut response = Response::builder()
            .header("etag", etag)
            .header("last-modified", "Mon, 01 Jan 2024 00:00:00 GMT")
            .header("x-goog-generation", generation)
            .header("x-goog-meta-place", "Zürich".as_bytes())
            .header("x-goog-hash", format!("crc32c={crc}"));
        let mut part = content.clone();
        if let Some((first, last)) = range.and_then(|range| range.strip_prefix("bytes=")?.split_once('-')) {
            response = response
                .status(206)
                .header("content-range", format!("bytes {first}-{last}/{}", content.len()));
            part = content.slice(first.parse::<usize>().unwrap()..=last.parse().unwrap());
        }
        response.header("content-length", part.len()).body(self.body(part, fault)).unwrap()
    }

    fn body(&self, part: Bytes, fault: &Fault) -> Body {
        let half = stream::iter([Ok::<_, std::io::Error>(part.slice(..part.len() / 2))]);
        let pause = || tokio::time::sleep(std::time::Duration::from_millis(50));
        match fault {
            Fault::Cut => Body::from_stream(
                half.chain(stream::once(pause()).map(|()| Err(std::io::Error::other("cut")))),
            ),
            Fault::Stall => Body::from_stream(half.chain(stream::pending())),
            Fault::Damage => [&[!part[0]], &part[1..]].concat().into(),
            Fault::Trickle => {
                Body::from_stream(stream::unfold((part, self.clone()), move |(mut rest, mock)| async move {
                    pause().await;
                    let piece =
                        rest.split_to(if mock.storage().is_slow { rest.len().min(1) } else { rest.len() });
                    (!piece.is_empty()).then_some((Ok::<_, std::io::Error>(piece), (rest, mock)))
                }))
            }
            _ => part.into(),
        }
    }
}
