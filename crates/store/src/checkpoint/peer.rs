//! A part's way from one agent to another. The one that wants it asks, so nobody can write to a machine.
//!
//! The token itself is never sent. It signs the request, and the list of files with their hashes.
//!
//! ```text
//! Request, a line of JSON ->
//!                         <- Reply, with the hashes that it has
//! the files' numbers      ->
//!                         <- their bytes, one after another, less those that a cut connection has brought
//!                         <- empty lines while it still hashes, and then Reply with all of them
//! ```

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use aws_lc_rs::hmac;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use nix::errno::Errno;
use nix::sys::sendfile::sendfile;
use paceline_model::checkpoint::SaveId;
use paceline_model::{keys, text};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::arrival::{Arrival, lost};
use super::local_copies::{Likeness, LocalCopies};
use super::manifest::{self, Manifest};
use super::own_folder::VERSION;
use super::{Progress, Trouble, give_way_to_training};

const MOST_CALLERS: usize = 64;
const REQUEST_BYTES: u64 = 1024;
const GREETING_WITHIN: Duration = Duration::from_secs(3);
const LONGEST_SILENCE: Duration = Duration::from_secs(30);

#[derive(Serialize, Deserialize)]
struct Request {
    version: u32,
    id: SaveId,
    part: u32,
    signature: String,
    /// It has so many bytes of the first file that it will ask for.
    #[serde(default)]
    has: u64,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Reply {
    Part {
        manifest: String,
        signature: String,
        /// It heeds the request's `has`, which the first release does not.
        #[serde(default)]
        skips: bool,
    },
    Damaged(String),
    Refused(String),
}

impl Reply {
    fn signed(key: &Key, manifest: Result<&Manifest, &Trouble>) -> io::Result<Self> {
        Ok(match manifest {
            Ok(manifest) => {
                let text = serde_json::to_string(manifest)?;
                Self::Part { signature: key.sign(&text), manifest: text, skips: true }
            }
            Err(trouble) => Self::Damaged(trouble.text().into()),
        })
    }
}

/// It signs with each of the token's keys, since a peer may have started before the newest was made.
#[derive(Clone)]
pub(super) struct Key(Vec<hmac::Key>, String);

impl Key {
    pub(super) fn new(token: &str, job: &str) -> Self {
        let keys = keys::of(token).map(|key| hmac::Key::new(hmac::HMAC_SHA256, key.as_bytes()));
        Self(keys.collect(), format!("paceline checkpoint\0{job}\0"))
    }

    fn sign(&self, text: &str) -> String {
        let text = [&self.1, text].concat();
        let tags = self.0.iter().map(|key| STANDARD.encode(hmac::sign(key, text.as_bytes())));
        Vec::from_iter(tags).join(keys::SEPARATOR)
    }

    fn has_signed(&self, text: &str, signature: &str) -> bool {
        let text = [&self.1, text].concat();
        let mut tags = keys::of(signature).filter_map(|tag| STANDARD.decode(tag).ok());
        tags.any(|tag| self.0.iter().any(|key| hmac::verify(key, text.as_bytes(), &tag).is_ok()))
    }
}

fn send(mut stream: &TcpStream, message: &impl Serialize) -> io::Result<()> {
    stream.write_all(&[serde_json::to_vec(message)?, b"\n".into()].concat())
}

/// `None` for an empty line.
fn receive<T: DeserializeOwned>(
    stream: &mut BufReader<&TcpStream>,
    most_bytes: u64,
) -> io::Result<Option<T>> {
    let mut line = Vec::new();
    match stream.take(most_bytes).read_until(b'\n', &mut line)? {
        0 => Err(io::ErrorKind::UnexpectedEof.into()),
        1 => Ok(None),
        _ => Ok(Some(serde_json::from_slice(&line)?)),
    }
}

fn be_patient(stream: &TcpStream, patience: Duration) -> io::Result<()> {
    stream
        .set_nodelay(true)
        .and(stream.set_read_timeout(Some(patience)))
        .and(stream.set_write_timeout(Some(patience)))
}

/// Never returns. `copies_with` may first have to make the part.
pub(super) fn serve(
    listener: &TcpListener,
    key: Key,
    copies_with: impl Fn(SaveId) -> Option<LocalCopies> + Send + Sync + 'static,
) {
    let shared = Arc::new((key, copies_with));
    loop {
        match listener.accept() {
            Ok((stream, _)) if Arc::strong_count(&shared) <= MOST_CALLERS => {
                let shared = shared.clone();
                let _ = std::thread::Builder::new()
                    .name("copy-out".into())
                    .spawn(move || answer(&stream, &shared.0, &shared.1));
            }
            // The caller tries again.
            _ => std::thread::sleep(Duration::from_millis(5)),
        }
    }
}

fn answer(
    mut stream: &TcpStream,
    key: &Key,
    copies_with: &impl Fn(SaveId) -> Option<LocalCopies>,
) -> io::Result<()> {
    be_patient(stream, GREETING_WITHIN)?;
    let mut reader = BufReader::new(stream);
    let Some(Request { id, part, signature, mut has, .. }) = receive(&mut reader, REQUEST_BYTES)? else {
        return Ok(());
    };
    if !key.has_signed(&format!("{id} {part}"), &signature) {
        return send(stream, &Reply::Refused("the token is wrong".into()));
    }
    give_way_to_training();
    be_patient(stream, LONGEST_SILENCE)?;
    let Some(local_copies) = copies_with(id) else {
        return send(stream, &Reply::Refused("it is not ready yet".into()));
    };
    let manifest =
        local_copies.manifest(id, part).and_then(|manifest| local_copies.check(&manifest).map(|()| manifest));
    send(stream, &Reply::signed(key, manifest.as_ref())?)?;
    let Ok(manifest) = manifest else { return Ok(()) };
    let numbers = receive::<Vec<usize>>(&mut reader, manifest::MOST_BYTES)?.unwrap_or_default();
    let (done, hashed) = mpsc::channel();
    let hashing = local_copies.clone();
    // The hashes are of use even if the caller goes.
    std::thread::Builder::new()
        .name("copy-hash".into())
        .spawn(move || done.send(hashing.hashed(id, part, |_| Ok(()))))?;
    for number in numbers {
        let size = manifest.files.get(number).ok_or(io::ErrorKind::InvalidData)?.size;
        send_file(
            stream,
            &File::open(local_copies.path(&manifest, number))?,
            std::mem::take(&mut has)..size,
        )?;
    }
    loop {
        match hashed.recv_timeout(Duration::from_secs(1)) {
            Ok(manifest) => return send(stream, &Reply::signed(key, manifest.as_ref())?),
            Err(RecvTimeoutError::Timeout) => stream.write_all(b"\n")?,
            Err(RecvTimeoutError::Disconnected) => return Ok(()),
        }
    }
}

/// `io::copy` would take it through a small buffer, since the file might change on the way. The hash shows that.
fn send_file(stream: &TcpStream, mut file: &File, range: Range<u64>) -> io::Result<()> {
    let mut left = range.end.saturating_sub(file.seek(SeekFrom::Start(range.start))?);
    while left > 0 {
        match sendfile(stream, file, None, left.min(1 << 30) as usize) {
            Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
            Ok(sent) => left -= sent as u64,
            Err(Errno::EINTR) => {}
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}

pub(super) struct Wanted<'a> {
    pub id: SaveId,
    pub part: u32,
    /// How many times its size must be free.
    pub room: u64,
    pub progress: &'a Progress,
}

/// With whether the peer skips what has arrived.
fn receive_manifest(
    reader: &mut BufReader<&TcpStream>,
    key: &Key,
    wanted: &Wanted,
) -> Result<(Manifest, bool), Trouble> {
    loop {
        match receive(reader, 2 * manifest::MOST_BYTES).map_err(lost)? {
            None => wanted.progress.advance(0)?,
            Some(Reply::Part { manifest, signature, skips }) if key.has_signed(&manifest, &signature) => {
                return Ok((Manifest::parse(manifest.as_bytes(), wanted.id, wanted.part)?, skips));
            }
            Some(Reply::Part { .. }) => return Err(Trouble::Passing("its token is wrong".into())),
            Some(Reply::Refused(why)) => return Err(Trouble::Passing(text::line(&why, 300))),
            Some(Reply::Damaged(why)) => return Err(Trouble::Damaged(text::line(&why, 300))),
        }
    }
}

/// It calls again after a cut, as long as each call brings something.
pub(super) fn fetch(
    peer: SocketAddr,
    key: &Key,
    local_copies: &LocalCopies,
    wanted: &Wanted,
) -> Result<(), Trouble> {
    let mut arrival = None;
    let position = |arrival: &Option<Arrival>| arrival.as_ref().map(Arrival::position).unwrap_or_default();
    loop {
        let before = position(&arrival);
        match call(peer, key, local_copies, wanted, &mut arrival) {
            Err(Trouble::Passing(_)) if position(&arrival) > before && !wanted.progress.is_cancelled() => {}
            outcome => break outcome?,
        }
    }
    Ok(arrival.map_or(Ok(()), |it| local_copies.put(it.draft))?)
}

fn call(
    peer: SocketAddr,
    key: &Key,
    local_copies: &LocalCopies,
    wanted: &Wanted,
    arrival: &mut Option<Arrival>,
) -> Result<(), Trouble> {
    let Wanted { id, part, room, progress } = *wanted;
    let (whole, has) = arrival.as_ref().map(Arrival::position).unwrap_or_default();
    let stream = TcpStream::connect_timeout(&peer, GREETING_WITHIN).map_err(lost)?;
    let request = Request { version: VERSION, id, part, signature: key.sign(&format!("{id} {part}")), has };
    be_patient(&stream, LONGEST_SILENCE).and_then(|()| send(&stream, &request)).map_err(lost)?;
    let mut reader = BufReader::new(&stream);
    let (manifest, skips) = receive_manifest(&mut reader, key, wanted)?;
    let arrival = match arrival {
        Some(arrival) => arrival,
        None => {
            let draft = local_copies.draft(manifest, Likeness::Hash)?;
            draft.check_room(room)?;
            progress.expect(draft.missing_bytes());
            arrival.insert(Arrival::new(draft))
        }
    };
    let numbers = arrival.draft.missing.iter().skip(whole).map(|(number, _)| number);
    send(&stream, &Vec::from_iter(numbers)).map_err(lost)?;
    io::copy(&mut reader.by_ref().take(if skips { 0 } else { has }), &mut io::sink()).map_err(lost)?;
    arrival.receive(&mut reader, progress)?;
    let (Arrival { draft, hashes, .. }, (hashed, _)) = (arrival, receive_manifest(&mut reader, key, wanted)?);
    for ((number, item), hash) in draft.missing.iter().zip(hashes) {
        let signed = hashed.files.get(*number).filter(|signed| signed.is_same_as(item));
        let signed = signed.ok_or(Trouble::Passing("its list of files has changed".into()))?;
        signed.verify(*hash)?;
        draft.manifest.files.get_mut(*number).into_iter().for_each(|item| item.clone_from(signed));
    }
    Ok(())
}
