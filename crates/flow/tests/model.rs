//! The table against a plain list, and at its full size.

use std::collections::BTreeSet;
use std::hash::{Hash, Hasher};
use std::time::{Duration, Instant};

use fastrand::Rng;
use passt_flow::{FlowId, InsertError, Table};

const LIMIT: usize = 100;

/// Groups of four keys share their whole hash, as a few do in any large table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Key(u16);

impl Hash for Key {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        (self.0 / 4).hash(hasher);
    }
}

struct Expected {
    id: FlowId,
    keys: [Option<Key>; 2],
    state: u64,
    deadline: Option<Instant>,
}

struct Run {
    rng: Rng,
    now: Instant,
    table: Table<Key, u64>,
    model: Vec<Expected>,
    /// Every id so far, most of them stale.
    ids: Vec<FlowId>,
}

impl Run {
    fn key(&mut self) -> Key {
        Key(self.rng.u16(..500))
    }

    fn owner(&self, key: Key) -> Option<FlowId> {
        self.model
            .iter()
            .find(|flow| flow.keys.contains(&Some(key)))
            .map(|flow| flow.id)
    }

    /// A recent id, and its place in the model if it is live.
    fn some_id(&mut self) -> Option<(FlowId, Option<usize>)> {
        let live = self.model.iter().map(|flow| flow.id);
        let recent = self.ids.iter().rev().take(30).copied();
        let id = self.rng.choice(live.chain(recent).collect::<Vec<_>>())?;
        Some((id, self.model.iter().position(|flow| flow.id == id)))
    }

    fn insert(&mut self) {
        let (key, state) = (self.key(), self.rng.u64(..));
        let other = [None, Some(key), Some(Key(key.0 ^ 1)), Some(self.key())][self.rng.usize(..4)];
        let result = self.table.insert(key, other, state);
        if self.model.len() == LIMIT {
            assert_eq!(result, Err(InsertError::Full));
        } else if self
            .owner(key)
            .or(other.and_then(|key| self.owner(key)))
            .is_some()
        {
            assert_eq!(result, Err(InsertError::Duplicate));
        } else {
            let id = result.unwrap();
            assert!(!self.ids.contains(&id));
            assert_eq!(
                (FlowId::from_bits(id.to_bits()), id.to_bits() >> 56),
                (id, 0)
            );
            self.ids.push(id);
            self.model.push(Expected {
                id,
                keys: [Some(key), other],
                state,
                deadline: None,
            });
        }
    }

    fn remove(&mut self) {
        if let Some((id, place)) = self.some_id() {
            assert_eq!(
                self.table.remove(id),
                place.map(|place| self.model.remove(place).state)
            );
            assert_eq!(self.table.get(id), None);
        }
    }

    fn touch(&mut self) {
        let Some((id, place)) = self.some_id() else {
            return;
        };
        let deadline = self.now + Duration::from_millis(self.rng.u64(..500));
        self.table.wake_by(id, deadline);
        assert_eq!(
            self.table.get_mut(id).map(|state| *state ^= 1).is_some(),
            place.is_some()
        );
        if let Some(flow) = place.map(|place| &mut self.model[place]) {
            flow.state ^= 1;
            flow.deadline = Some(flow.deadline.map_or(deadline, |old| old.min(deadline)));
        }
    }

    fn expire(&mut self) {
        self.now += Duration::from_millis(self.rng.u64(..10));
        let earliest = self
            .table
            .next_deadline()
            .filter(|deadline| *deadline <= self.now);
        let due = self.table.pop_due(self.now);
        let flow = due.map(|id| self.model.iter_mut().find(|flow| flow.id == id).unwrap());
        assert_eq!(flow.map(|flow| flow.deadline.take().unwrap()), earliest);
    }

    fn compare(&mut self) {
        let key = self.key();
        assert_eq!(self.table.find(&key), self.owner(key));
        assert_eq!(self.table.len(), self.model.len());
        let deadlines = self.model.iter().filter_map(|flow| flow.deadline);
        assert_eq!(self.table.next_deadline(), deadlines.min());
        self.model.sort_by_key(|flow| flow.id);
        assert!(
            self.table
                .iter()
                .eq(self.model.iter().map(|flow| (flow.id, &flow.state)))
        );
    }
}

#[test]
fn behaves_like_a_list() {
    for seed in 0..10 {
        println!("seed {seed}");
        let (rng, table) = (Rng::with_seed(seed), Table::new(LIMIT, [seed as u8; 16]));
        let mut run = Run {
            rng,
            now: Instant::now(),
            table,
            model: Vec::new(),
            ids: Vec::new(),
        };
        for step in 0..4000 {
            let is_filling = step / 1000 % 2 == 0;
            match run.rng.u8(..10) {
                0 => run.insert(),
                1 => run.remove(),
                2..5 if is_filling => run.insert(),
                2..5 => run.remove(),
                5..9 => run.touch(),
                _ => run.expire(),
            }
            run.compare();
        }
    }
}

#[test]
fn holds_128k_flows_and_expires_them_in_order() {
    let (count, start) = (1 << 17, Instant::now());
    let mut table = Table::new(count as usize, [1; 16]);
    for number in 0..count {
        let rank: u64 = number * 77_777 % count;
        let id = table.insert(rank, Some(count + rank), rank).unwrap();
        table.wake_by(id, start + Duration::from_secs(rank));
    }
    assert_eq!(table.insert(u64::MAX, None, 0), Err(InsertError::Full));
    for rank in 0..count {
        let id = table.pop_due(start + Duration::from_secs(rank)).unwrap();
        assert_eq!(table.find(&(count + rank)), Some(id));
        assert_eq!(table.remove(id), Some(rank));
    }
    assert!(table.is_empty() && table.next_deadline().is_none());
}

#[test]
fn an_interrupted_walk_sees_every_lasting_flow_once() {
    let mut table = Table::new(1000, [2; 16]);
    let lasts = |number: u32| number < 500 && number.is_multiple_of(3);
    for number in 0..500 {
        table.insert(number, None, number).unwrap();
    }
    let (mut last, mut seen) = (None, BTreeSet::new());
    while let Some((id, number)) = {
        table
            .iter_after(last)
            .next()
            .map(|(id, number)| (id, *number))
    } {
        assert!(seen.insert(number));
        last = Some(id);
        if !lasts(number) {
            table.remove(id);
        }
        if number < 250 {
            table.insert(1000 + number, None, 1000 + number).unwrap();
        }
    }
    assert!(
        (0..500)
            .filter(|number| lasts(*number))
            .all(|number| seen.contains(&number))
    );
}

#[test]
fn keys_are_listed_and_states_changed_in_a_walk() {
    let mut table = passt_flow::Table::new(100, [7; 16]);
    let ids = Vec::from_iter(
        (0..70).map(|key| table.insert(key, (key == 69).then_some(100), key).unwrap()),
    );
    ids[1..69].iter().for_each(|id| _ = table.remove(*id));
    let (first, last) = (ids[0], ids[69]);
    assert_eq!(
        Vec::from_iter(table.keys()),
        [(0, first), (69, last), (100, last)]
    );
    assert_eq!(
        (table.keys_of(last), table.keys_of(ids[1])),
        (Some((69, Some(100))), None)
    );
    table
        .iter_mut()
        .for_each(|(id, state)| *state += i32::from(id == last));
    assert_eq!(Vec::from_iter(table.iter()), [(first, &0), (last, &70)]);
}
