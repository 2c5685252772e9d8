//! The pump with no shadow: as a library, and through `walpump drain`.

mod agreement;
mod cuts;
mod damage;
mod live;
mod mutants;
mod paths;
mod rig;
mod round_trip;
mod user_values;
mod waldump;
mod writer;
