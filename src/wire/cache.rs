//! What sidecars say to each other about who keeps a prefix.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;

use super::{
    fields::identity_id,
    layout::layout,
    pb::{self, bequest, settlement, taken},
    peer::malformed,
    reuse::chain,
    version::{PEER_VERSION, check_version},
};
use crate::{
    cache::{
        Bequest, Contest, MAX_PLACES, MAX_PREFIXES, Offered, Place, Settlement, Shard, Stop, Taken,
    },
    handoff::{EngineId, Failure, limits},
    reuse::Shape,
};

impl From<&Bequest> for pb::Bequest {
    fn from(Bequest { from, shard, places, prefixes, displaces }: &Bequest) -> Self {
        let place = |place: &Place| bequest::Place {
            holder: place.holder.as_str().into(),
            num_ranks: place.num_ranks,
            rank: place.rank,
        };
        let prefix = |prefix: &Offered| bequest::Prefix {
            chain: Some((&*prefix.chain).into()),
            age_us: micros(prefix.age),
            spare: prefix.is_spare,
        };
        let layout = &**shard.shape.layout();
        Self {
            version: PEER_VERSION,
            address: from.to_string(),
            identity: Bytes::copy_from_slice(&shard.identity().0),
            layout: Some(layout.into()),
            made_with: layout.made_with().clone(),
            places: places.iter().map(place).collect(),
            prefixes: prefixes.iter().map(prefix).collect(),
            displaces: *displaces,
        }
    }
}

pub fn bequest(request: pb::Bequest) -> Result<Bequest, Failure> {
    check_version(request.version)?;
    if !(1..=MAX_PLACES).contains(&request.places.len()) || request.prefixes.len() > MAX_PREFIXES {
        return Err(malformed("a bequest's number of places or prefixes"));
    }
    let layout = layout(request.layout.unwrap_or_default());
    let layout = layout.and_then(|one| one.and_made_with(request.made_with)).map_err(malformed)?;
    let identity = identity_id(&request.identity).map_err(malformed)?;
    let shape = Shape::new(identity, Arc::new(layout)).map_err(malformed)?;
    let shard = Shard::of_attention(&shape).or_else(|| Shard::of_ends(&shape));
    let place = |bequest::Place { holder: name, num_ranks, rank }| match rank < num_ranks
        && num_ranks as usize <= limits::RANKS
    {
        true => Ok(Place { holder: holder(&name)?, num_ranks, rank }),
        false => Err(malformed("a place's rank")),
    };
    let prefix = |prefix: bequest::Prefix| {
        let chain = chain(&prefix.chain.unwrap_or_default())?;
        Ok(Offered { chain, age: Duration::from_micros(prefix.age_us), is_spare: prefix.spare })
    };
    Ok(Bequest {
        from: request.address.parse().map_err(malformed)?,
        shard: Arc::new(shard.ok_or_else(|| malformed("a shard's size"))?),
        places: request.places.into_iter().map(place).collect::<Result<_, _>>()?,
        prefixes: request.prefixes.into_iter().map(prefix).collect::<Result<_, Failure>>()?,
        displaces: request.displaces,
    })
}

impl From<&Settlement> for pb::Settlement {
    fn from(Settlement { identity, chain, age, contest }: &Settlement) -> Self {
        let contest = contest.as_ref().map(|contest| settlement::Contest {
            address: contest.from.to_string(),
            holder: contest.holder.as_str().into(),
            engine_id: contest.producer.as_str().into(),
            horizon_us: contest.horizon.map(micros),
        });
        Self {
            version: PEER_VERSION,
            identity: Bytes::copy_from_slice(&identity.0),
            chain: Some((&**chain).into()),
            age_us: micros(*age),
            contest,
        }
    }
}

pub fn settlement(request: pb::Settlement) -> Result<Settlement, Failure> {
    check_version(request.version)?;
    let contest = |contest: settlement::Contest| {
        Ok::<_, Failure>(Contest {
            from: contest.address.parse().map_err(malformed)?,
            holder: holder(&contest.holder)?,
            producer: EngineId::new(&contest.engine_id).map_err(malformed)?,
            horizon: contest.horizon_us.map(Duration::from_micros),
        })
    };
    Ok(Settlement {
        identity: identity_id(&request.identity).map_err(malformed)?,
        chain: chain(&request.chain.unwrap_or_default())?,
        age: Duration::from_micros(request.age_us),
        contest: request.contest.map(contest).transpose()?,
    })
}

impl From<Taken> for pb::Taken {
    fn from(Taken { prefixes, blocks, stop }: Taken) -> Self {
        let stop = match stop {
            Stop::Done => taken::Stop::Done,
            Stop::NoRoom => taken::Stop::NoRoom,
            Stop::Refused => taken::Stop::Refused,
        };
        Self { prefixes, blocks, stop: stop.into() }
    }
}

impl From<pb::Taken> for Taken {
    fn from(taken: pb::Taken) -> Self {
        let stop = match taken.stop() {
            taken::Stop::Done => Stop::Done,
            taken::Stop::NoRoom => Stop::NoRoom,
            taken::Stop::Refused => Stop::Refused,
        };
        Self { prefixes: taken.prefixes, blocks: taken.blocks.min(u32::MAX.into()), stop }
    }
}

fn holder(name: &str) -> Result<EngineId, Failure> {
    let holder = EngineId::new(name).ok().filter(EngineId::is_cache);
    holder.ok_or_else(|| malformed("a holder's name"))
}

fn micros(time: Duration) -> u64 {
    time.as_micros().try_into().unwrap_or(u64::MAX)
}
