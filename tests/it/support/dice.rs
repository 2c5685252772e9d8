//! Choices that follow from a seed.

pub struct Dice(pub u64);

impl Dice {
    pub fn below(&mut self, limit: u64) -> u64 {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.0 >> 33) % limit
    }

    /// Empty, short, compressed, out of line, or both.
    pub fn body(&mut self) -> String {
        let noise: String = (0..400).map(|_| format!("{:x}", self.below(1 << 31))).collect();
        match self.below(6) {
            0 => String::new(),
            1 => noise[..8].repeat(500),
            2 => noise,
            3 => noise.repeat(9) + &"z".repeat(20_000),
            _ => noise[..8].to_owned(),
        }
    }
}
