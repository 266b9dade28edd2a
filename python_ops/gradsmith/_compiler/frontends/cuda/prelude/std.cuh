// The parts of C++'s library that device code uses.

namespace std {
using ::int8_t, ::int16_t, ::int32_t, ::int64_t, ::uint8_t, ::uint16_t, ::uint32_t, ::uint64_t;
using ::size_t, ::ptrdiff_t, ::intptr_t, ::uintptr_t, ::abs, ::fma, ::isnan, ::isinf, ::isfinite, ::signbit, ::lround;
using ::llround, ::fdim, ::ldexp, ::modf, ::lgamma, ::tgamma, ::frexp, ::ilogb, ::logb, ::scalbn;
using ::remainder, ::remquo, ::nearbyint, ::nextafter, ::lrint, ::memcpy, ::memset;

template <class T> __GS_ANY constexpr const T& max(const T& a, const T& b) { return a < b ? b : a; }
template <class T> __GS_ANY constexpr const T& min(const T& a, const T& b) { return b < a ? b : a; }
template <class T> __GS_ANY constexpr const T& clamp(const T& x, const T& low, const T& high) {
  return x < low ? low : high < x ? high : x;
}
template <class T> __GS_ANY void swap(T& a, T& b) { T old = a; a = b, b = old; }

template <class To, class From> __GS_ANY To bit_cast(From x) { return __gs_bit_cast<To>(x); }

template <class T, T kValue>
struct integral_constant {
  static constexpr T value = kValue;
  __GS_ANY constexpr operator T() const { return kValue; }
};
template <bool kValue> using bool_constant = integral_constant<bool, kValue>;
using true_type = bool_constant<true>;
using false_type = bool_constant<false>;

template <class A, class B> using is_same = bool_constant<__is_same(A, B)>;
template <class A, class B> constexpr bool is_same_v = __is_same(A, B);
#define __GS_TRAIT(name)                                        \
  template <class T> using name = bool_constant<__##name(T)>;   \
  template <class T> constexpr bool name##_v = __##name(T);
__GS_TRAIT(is_floating_point) __GS_TRAIT(is_integral) __GS_TRAIT(is_signed) __GS_TRAIT(is_unsigned)
__GS_TRAIT(is_arithmetic) __GS_TRAIT(is_pod) __GS_TRAIT(is_pointer) __GS_TRAIT(is_trivially_copyable)
#define __GS_TRANSFORM(name, result)                            \
  template <class T> struct name { using type = result(T); };   \
  template <class T> using name##_t = result(T);
__GS_TRANSFORM(remove_const, __remove_const) __GS_TRANSFORM(remove_cv, __remove_cv)
__GS_TRANSFORM(remove_reference, __remove_reference_t) __GS_TRANSFORM(decay, __decay)

template <bool kHolds, class A, class B> struct conditional { using type = A; };
template <class A, class B> struct conditional<false, A, B> { using type = B; };
template <bool kHolds, class A, class B> using conditional_t = typename conditional<kHolds, A, B>::type;
template <bool kHolds, class T = void> struct enable_if { using type = T; };
template <class T> struct enable_if<false, T> {};
template <bool kHolds, class T = void> using enable_if_t = typename enable_if<kHolds, T>::type;

template <class T> __GS_ANY remove_reference_t<T>&& move(T&& x) { return static_cast<remove_reference_t<T>&&>(x); }
template <class T> __GS_ANY T&& forward(remove_reference_t<T>& x) { return static_cast<T&&>(x); }

template <class T>
struct initializer_list {
  const T* first;
  size_t count;
  __GS_ANY constexpr const T* begin() const { return first; }
  __GS_ANY constexpr const T* end() const { return first + count; }
  __GS_ANY constexpr size_t size() const { return count; }
};
#define __GS_EXTREME(name)                                    \
  template <class T>                                          \
  __GS_ANY constexpr T name(initializer_list<T> values) {     \
    T best = *values.begin();                                 \
    for (const T value : values) best = std::name(best, value); \
    return best;                                              \
  }
__GS_EXTREME(min) __GS_EXTREME(max)

template <class T, size_t kSize>
struct array {
  T items[kSize];
  __GS_ANY constexpr T& operator[](size_t i) { return items[i]; }
  __GS_ANY constexpr const T& operator[](size_t i) const { return items[i]; }
  __GS_ANY constexpr T* data() { return items; }
  __GS_ANY constexpr T* begin() { return items; }
  __GS_ANY constexpr T* end() { return items + kSize; }
  __GS_ANY constexpr const T* data() const { return items; }
  __GS_ANY constexpr const T* begin() const { return items; }
  __GS_ANY constexpr const T* end() const { return items + kSize; }
  __GS_ANY constexpr size_t size() const { return kSize; }
  __GS_ANY constexpr T& front() { return items[0]; }
  __GS_ANY constexpr T& back() { return items[kSize - 1]; }
  __GS_ANY void fill(T value) { for (T& item : items) item = value; }
};

template <class A, class B>
struct pair {
  A first;
  B second;
  pair() = default;
  __GS_ANY constexpr pair(A first, B second) : first(first), second(second) {}
};
template <class A, class B> __GS_ANY constexpr pair<A, B> make_pair(A a, B b) { return {a, b}; }

#define __GS_OPERATION(name, op)                                                             \
  template <class = void> struct name {                                                      \
    template <class A, class B> __GS_ANY auto operator()(A a, B b) const { return a op b; }  \
  };
__GS_OPERATION(plus, +) __GS_OPERATION(multiplies, *) __GS_OPERATION(less, <) __GS_OPERATION(greater, >)

template <class T> struct numeric_limits;
#define __GS_LIMITS(T, least, most, lowest_value, step)                   \
  template <> struct numeric_limits<T> {                                  \
    static constexpr bool has_infinity = step > 0;                        \
    __GS_ANY static constexpr T min() { return least; }                   \
    __GS_ANY static constexpr T max() { return most; }                    \
    __GS_ANY static constexpr T lowest() { return lowest_value; }         \
    __GS_ANY static constexpr T epsilon() { return step; }                \
    __GS_ANY static constexpr T infinity() { return step ? INFINITY : 0; } \
    __GS_ANY static constexpr T quiet_NaN() { return step ? NAN : 0; }    \
  };
__GS_LIMITS(float, FLT_MIN, FLT_MAX, -FLT_MAX, FLT_EPSILON)
__GS_LIMITS(double, DBL_MIN, DBL_MAX, -DBL_MAX, DBL_EPSILON)
__GS_LIMITS(__half, 0x1p-14f, 65504.f, -65504.f, 0x1p-10f)
__GS_LIMITS(__nv_bfloat16, FLT_MIN, 0x1.fep127f, -0x1.fep127f, 0x1p-7f)
#define __GS_WHOLE_LIMITS(T, U) \
  __GS_LIMITS(T, ~((U)-1 >> 1), (U)-1 >> 1, ~((U)-1 >> 1), 0) __GS_LIMITS(U, 0, -1, 0, 0)
__GS_WHOLE_LIMITS(int8_t, uint8_t) __GS_WHOLE_LIMITS(short, ushort) __GS_WHOLE_LIMITS(int, unsigned)
__GS_WHOLE_LIMITS(long, unsigned long) __GS_WHOLE_LIMITS(long long, unsigned long long)
}  // namespace std

namespace cuda { namespace std = ::std; }
