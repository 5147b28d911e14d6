// Normal numbers, in loops of a fixed length that the compiler turns into vectors.

// Philox4x32-10 (Salmon et al. 2011), as in TensorFlow: four words for each count from `counter`
// on.
TARGET inline void random_words(std::uint64_t key, std::uint64_t counter,
                                std::uint32_t (&words)[kPairs]) {
  constexpr int kCounts = kPairs / 4;
  std::uint32_t a[kCounts], b[kCounts], c[kCounts] = {}, d[kCounts] = {};
  for (int i = 0; i < kCounts; ++i) a[i] = counter + i, b[i] = (counter + i) >> 32;
  std::uint32_t low = key, high = key >> 32;
  for (int round = 0; round < 10; ++round, low += 0x9E3779B9, high += 0xBB67AE85)
    for (int i = 0; i < kCounts; ++i) {
      const std::uint64_t p = std::uint64_t{0xD2511F53} * a[i],
                          q = std::uint64_t{0xCD9E8D57} * c[i];
      a[i] = std::uint32_t(q >> 32) ^ b[i] ^ low, b[i] = q;
      c[i] = std::uint32_t(p >> 32) ^ d[i] ^ high, d[i] = p;
    }
  for (int i = 0; i < kCounts; ++i)
    words[4 * i] = a[i], words[4 * i + 1] = b[i], words[4 * i + 2] = c[i], words[4 * i + 3] = d[i];
}

// Of a positive normal float, by the series of `2 atanh` on a mantissa between √½ and √2.
TARGET inline float logarithm(float x) {
  std::int32_t bits;
  std::memcpy(&bits, &x, sizeof x);
  const std::int32_t exponent = (bits - 0x3F3504F3) >> 23;
  bits -= exponent * (1 << 23);
  std::memcpy(&x, &bits, sizeof x);
  const float s = (x - 1) / (x + 1), t = s * s;
  return float(M_LN2) * exponent +
         s * (2 + t * (2.f / 3 + t * (2.f / 5 + t * (2.f / 7 + t * (2.f / 9)))));
}

// Box and Muller's transform of `kPairs` words, each of which holds an angle and a radius.
TARGET inline void normal_numbers(std::uint64_t key, std::uint64_t counter, const float* circle,
                                  float* sines, float* cosines) {
  constexpr int kBits = 32 - kAngleBits;
  std::uint32_t words[kPairs];
  random_words(key, counter, words);
  float radii[kPairs];
  for (int i = 0; i < kPairs; ++i)
    radii[i] = std::sqrt(-2 * logarithm((int(words[i] % (1 << kBits)) + 0.5f) / (1 << kBits)));
  for (int i = 0; i < kPairs; ++i) {
    const float* turn = circle + 2 * (words[i] >> kBits);
    sines[i] = radii[i] * turn[0], cosines[i] = radii[i] * turn[1];
  }
}

// `mean + scale * noise`, of which the first two may be null. Every entry is rounded alike.
TARGET inline void scaled(const float* noise, const float* scale, const float* mean, Index count,
                          float* to) {
  for (Index i = 0; i < count; i += kLanes) {
    const Index left = count - i;
    const Vector times = scale ? up_to(scale + i, left) : 1 - Vector{};
    const Vector values =
        up_to(noise + i, left) * times + (mean ? up_to(mean + i, left) : Vector{});
    left < kLanes ? store_some(to + i, values, left) : put(to + i, values);
  }
}
