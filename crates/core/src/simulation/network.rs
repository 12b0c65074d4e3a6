//! Streams that keep their order, take time, and stall while either end is cut off.

use std::collections::VecDeque;
use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use paceline_model::{Directive, Ledger, Report, Want};

use super::{Happening, Step, World, seconds};
use crate::coordinator::StreamId;
use crate::lifecycle::Event;

/// `None` is the end of the stream.
type Queue<T> = VecDeque<(Instant, Option<T>)>;

pub(super) struct Link {
    pub pod: usize,
    pub site: usize,
    pub opened: Instant,
    up: Queue<Report>,
    down: Queue<Directive>,
    /// The coordinator has had a report on it, and has not seen or made its end.
    pub is_attended: bool,
    /// When a fault last touched it, until a report from after that has got through.
    tainted_at: Option<Instant>,
    /// What the agent had when it said hello.
    pub ledger: Ledger,
}

impl Link {
    pub(super) fn is_sound(&self) -> bool {
        self.tainted_at.is_none()
    }
}

pub(super) fn address_of(pod: usize) -> Ipv4Addr {
    Ipv4Addr::from_bits(0x0a00_0001 + pod as u32)
}

impl World {
    fn is_local(&self, pod: usize, site: usize) -> bool {
        self.sites[site].host == Some(pod)
    }

    pub(super) fn can_reach(&self, pod: usize, site: usize) -> bool {
        self.is_local(pod, site) || !(self.pods[pod].cut_off || self.sites[site].cut_off)
    }

    /// The newest coordinator, or for a while perhaps the one before.
    pub(super) fn resolve(&mut self) -> Option<usize> {
        let newest = self.sites.len().checked_sub(1)?;
        let may_be_stale = self.now < self.sites[newest].born + self.setup.stale_dns;
        if may_be_stale && self.rng.u8(..) < 230 { newest.checked_sub(1) } else { Some(newest) }
    }

    pub(super) fn dial(&mut self, pod: usize) {
        let site = self.sites.iter().position(|site| site.host == Some(pod)).or_else(|| self.resolve());
        let answers = |site: &usize| {
            self.sites[*site].core.is_some() && self.can_reach(pod, *site) && !self.pods[pod].deaf
        };
        let Some(site) = site.filter(answers).or(self.pods[pod].last_good.filter(answers)) else {
            return self.lose_link(pod, "connection refused");
        };
        self.pods[pod].last_good = Some(site);
        self.streams += 1;
        let link = Link {
            pod,
            site,
            opened: self.now,
            up: Queue::new(),
            down: Queue::new(),
            is_attended: false,
            tainted_at: self.sites[site].frozen.then_some(self.now),
            ledger: self.pods[pod].ledger().clone(),
        };
        self.links.insert(self.streams, link);
        (self.pods[pod].link, self.pods[pod].is_busy) = (Some(self.streams), false);
        self.handle(pod, Event::Connected);
    }

    pub(super) fn lose_link(&mut self, pod: usize, reason: &str) {
        self.hang_up(pod);
        self.handle(pod, Event::Disconnected(reason.into()));
    }

    /// Ends the pod's stream from its side, and has it dial again.
    pub(super) fn hang_up(&mut self, pod: usize) {
        self.send_up(pod, None);
        let lasted =
            self.pods[pod].link.take().is_some_and(|link| self.now > self.links[&link].opened + seconds(1));
        let pause = if lasted { Duration::from_millis(2) } else { self.pods[pod].redial_pause };
        self.pods[pod].redial_pause = (pause * 2).min(seconds(1));
        self.schedule(pod, pause, Happening::Dial);
    }

    fn arrival(&mut self, stream: u64) -> Instant {
        let link = &self.links[&stream];
        let latency =
            if self.is_local(link.pod, link.site) { Duration::from_micros(10) } else { self.setup.latency };
        self.now + self.up_to(latency)
    }

    pub(super) fn send_up(&mut self, pod: usize, report: Option<Report>) {
        let Some(stream) = self.pods[pod].link else { return };
        let at = self.arrival(stream);
        self.links.get_mut(&stream).unwrap().up.push_back((at, report));
    }

    pub(super) fn send_down(&mut self, site: usize, stream: u64, mut directive: Option<Directive>) {
        if let Some(order) = directive.as_mut().and_then(|directive| directive.order.as_mut()) {
            if let Some(sabotage) = self.setup.sabotage {
                sabotage.alter_order(order);
            }
            self.check_order(site, stream, order);
        }
        if self.links.contains_key(&stream) {
            let at = self.arrival(stream);
            let link = self.links.get_mut(&stream).unwrap();
            link.is_attended &= directive.is_some();
            link.down.push_back((at, directive));
        }
    }

    pub(super) fn deliveries(&self) -> impl Iterator<Item = (Instant, Step)> {
        self.links.iter().filter(|(_, link)| self.can_reach(link.pod, link.site)).flat_map(|(&id, link)| {
            let up = link.up.front().filter(|_| !self.sites[link.site].frozen).map(|(at, _)| (*at, true));
            let down = link
                .down
                .front()
                .filter(|_| !(self.pods[link.pod].frozen || self.pods[link.pod].deaf))
                .map(|(at, _)| (*at, false));
            up.into_iter().chain(down).map(move |(at, upward)| (at, Step::Deliver { link: id, upward }))
        })
    }

    pub(super) fn deliver(&mut self, stream: u64, upward: bool) {
        let link = self.links.get_mut(&stream).unwrap();
        let (pod, site) = (link.pod, link.site);
        if upward {
            let Some((_, Some(mut report))) = link.up.pop_front() else {
                self.links.remove(&stream);
                return self.with_coordinator(site, |core, now| core.closed(now, StreamId(stream)));
            };
            link.is_attended |= report.hello.is_some();
            let sent = self.pods[pod].born + report.readings.uptime;
            if let Some(sabotage) = self.setup.sabotage {
                sabotage.alter_report(&mut report, self.now - self.began);
            }
            let is_open = self.pods[pod].link == Some(stream) && !self.pods[pod].frozen;
            link.tainted_at.take_if(|at| is_open && sent > *at);
            if link.is_attended {
                self.oracle.knowledge.heard(self.now, site, pod, &report, self.now - sent);
            }
            let reached_at =
                self.sites[site].host.filter(|&host| host != pod).map(|host| address_of(host).into());
            let hello = report.hello.as_ref().map(|hello| (hello.ledger.clone(), report.state.leaving));
            self.with_coordinator(site, |core, now| core.report(now, StreamId(stream), reached_at, report));
            if let Some((ledger, is_leaving)) = hello.filter(|_| self.links[&stream].is_attended) {
                self.oracle.knowledge.greeted(self.now, site, pod, &ledger, is_leaving);
            }
            return;
        }
        let directive = link.down.pop_front().and_then(|(_, directive)| directive);
        if self.pods[pod].link != Some(stream) {
            return;
        }
        let Some(directive) = directive else { return self.lose_link(pod, "it closed the connection") };
        if let Some(order) = &directive.order {
            self.pods[pod].is_busy = order.want != Want::Wait;
            self.note(|| {
                format!("pod {pod} is told {:.150}", format!("#{:x} {:?}", order.admission, order.want))
            });
        }
        self.handle(pod, Event::Directive(directive));
    }

    /// What was sent still arrives. With `reset`, so does the end of each stream.
    pub(super) fn end_coordinator(&mut self, site: usize, reset: bool) {
        self.sites[site].core = None;
        self.sites[site].frozen = false;
        let streams = self.links.iter().filter(|(_, link)| link.site == site && reset).map(|(id, _)| *id);
        for stream in streams.collect::<Vec<_>>() {
            self.send_down(site, stream, None);
        }
    }

    pub(super) fn taint_links(&mut self, is_touched: impl Fn(&Link) -> bool) {
        self.links
            .values_mut()
            .filter(|link| is_touched(link))
            .for_each(|link| link.tainted_at = Some(self.now));
    }
}
